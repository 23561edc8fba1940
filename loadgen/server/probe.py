"""Single requests outside a trial. Only a generation says whether a server works."""

import math
from base64 import b64encode
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.checks.drift import idle_answer
from loadgen.config.options import Settings
from loadgen.config.secrets import screen_settings, secrets_in_environment
from loadgen.load.exchange import Exchange
from loadgen.load.measure import Sender
from loadgen.model.answers import IdleAnswer, Result
from loadgen.model.endpoint import Calibration, Dialect, Job, Target
from loadgen.model.record import BROKEN, SILENT, Record
from loadgen.model.request import CONTROL, RULER, Request
from loadgen.net.client import Http
from loadgen.protocols.address import parse_url
from loadgen.protocols.answer import Answer
from loadgen.protocols.bodies import encode
from loadgen.protocols.faults import is_internal
from loadgen.protocols.table import DEFAULT, protocol_named
from loadgen.workload import prompts

# Single requests outside a trial. Only a generation says whether a server works.


_ASK = prompts.CONTROL_ASK
_OPENING_WORDS = 4  # unlike any other request's, so that no cache answers it
CONTROL_WORDS = _OPENING_WORDS + len(_ASK.split())
_PROBE_TOKENS = 4
_RULER_SHARE = 3  # no tokenizer makes more than this many tokens of a common word
_RULER_MARGIN = 20  # words beyond a control's, so that the difference can be measured
_RULER_TOKENS = 2
_IDLE_TTFTS = 10  # a probe waits at least this many, and a second


class ProbeResult(NamedTuple):
    request: Request
    record: Record
    retry_after: float
    result: Result
    idle: IdleAnswer
    answer: Answer

    @property
    def ok(self) -> bool:
        return self.record.outcome == "ok"

    @property
    def state(self) -> str:
        """What a probe's outcome says is left of the server."""
        outcome = self.record.outcome
        if outcome in BROKEN:
            return "down"
        if outcome in SILENT:
            return "hung"
        return {"ok": "recovered", "throttled": "throttled"}.get(outcome, "erroring")


class Prober:
    """Its requests are in index block 0, which no trial uses."""

    def __init__(self, http: Http, first_index: int = 0) -> None:
        self._http = http
        self._indexes = count(first_index)

    def control(self, job: Job, output_tokens: int = _PROBE_TOKENS, forced: bool = False) -> Request:
        """A minimal request, which a chat model answers in a word unless it is forced to go on."""
        index = next(self._indexes)
        return Request(
            index=index,
            kind=CONTROL,
            messages=[{"role": "user", "content": f"{prompts.prompt(job.seed, index, _OPENING_WORDS)} {_ASK}"}],
            input_tokens=prompts.tokens_for(CONTROL_WORDS, job.calibration),
            output_tokens=output_tokens,
            params=job.endpoint.required,
            # With no finish reason, a model that chose to say nothing would look broken.
            forced=forced or not protocol_named(job.dialect.api).gives_finish_reason,
        )

    def ruler(self, job: Job, longest: int) -> Request:
        """Long enough to measure the tokens in a word, and short enough to fit whatever they are.

        Its `input_tokens` are its words.
        """
        return self.of_words(job, max(CONTROL_WORDS + _RULER_MARGIN, longest // _RULER_SHARE))

    def of_words(self, job: Job, words: int) -> Request:
        """A prompt that is sent only to be counted."""
        index = next(self._indexes)
        return Request(
            index=index,
            kind=RULER,
            messages=[{"role": "user", "content": prompts.prompt(job.seed, index, words)}],
            input_tokens=words,
            output_tokens=_RULER_TOKENS,
            forced=True,
            params=job.endpoint.required,
        )

    async def send(self, job: Job, request: Request, timeout: float | None = None) -> ProbeResult:
        if timeout:
            job = replace(job, timeouts=replace(job.timeouts, total=timeout, defaults=frozenset()))
        if request.kind == CONTROL:  # it asks only whether the server answers
            job = replace(job.calibrated(replace(job.calibration, honours_length=False)), check_content=False)
        request = encode(replace(request, hang_up_tokens=None, hang_up_s=None), job.dialect)
        exchange = Exchange(Sender(job, self._http, lambda event: None), request)
        ended = await exchange.run()
        record = ended.record
        record.in_flight = 1
        record.prompt_tokens_in_flight = request.input_tokens
        answer = exchange.reader.answer
        heard = Result(request, record, ended.flaws, answer.first.said)
        return ProbeResult(request, record, exchange.retry_after, heard, idle_answer(answer.first), answer)


def patience(job: Job) -> float:
    """How long a probe waits before it calls the server hung."""
    shortest = min(job.timeouts.stall, job.timeouts.first_token, job.timeouts.total)
    return max(shortest, _IDLE_TTFTS * job.calibration.idle_ttft_s + 1)


# Learn from the idle server's answers which fields it takes, how it keeps time and how it counts.


CONTROL_TOKENS = 16  # far more than "yes" takes, so a forced answer shows
# The share of its limit that a full answer has, by the server's count or by an estimate.
_FULL_COUNTED = 0.9
_FULL_ESTIMATED = 0.7
# No tokenizer makes fewer or more tokens of a common word. Outside this, its counts do not follow the prompt.
_FEWEST_TOKENS_PER_WORD = 0.5
_MOST_TOKENS_PER_WORD = 4
_FIRST_WORD_SLACK = 2  # it has no space before it, and may be two or three tokens
_SIGMAS = 4  # one prompt in 30,000 is further above its expected count
_MOST_ASSUMED_VARIANCE = 0.5  # of a word's cost, as in a vocabulary of only 4,096 tokens


def settles(dialect: Dialect, answer: ProbeResult) -> bool:
    """Whether the search for a richer spelling ends here: it works, or the server has failed outright."""
    record = answer.record
    if record.outcome in ("rejected", "server_error") and not (record.output_tokens or is_internal(record.said)):
        return False
    return not answer.ok or not dialect.force_field or is_full(answer)


def with_idle_times(calibration: Calibration, answer: ProbeResult) -> Calibration:
    record = answer.record
    if not answer.request.answer_tokens:  # no probe can be made shorter than this
        return replace(calibration, idle_ttft_s=(record.latency_ms or 0) / 1000, idle_tpot_s=0.0)
    spread_ms = (record.latency_ms or 0) / answer.request.answer_tokens  # for an answer that was not streamed
    return replace(
        calibration, idle_ttft_s=(record.ttft_ms or spread_ms) / 1000, idle_tpot_s=(record.tpot_ms or spread_ms) / 1000
    )


def with_counts(calibration: Calibration, control: ProbeResult, ruler: ProbeResult) -> Calibration:
    """Two counted prompts give the template's overhead and the tokens in a word."""
    control_tokens = control.record.input_tokens or 0
    tokens = ruler.record.input_tokens or 0
    words = ruler.request.input_tokens
    added = words - CONTROL_WORDS
    ratio = (tokens - control_tokens) / added
    if not _FEWEST_TOKENS_PER_WORD <= ratio <= _MOST_TOKENS_PER_WORD:
        return calibration
    if abs(tokens - control_tokens - added) <= _FIRST_WORD_SLACK:
        return replace(calibration, overhead=max(0, control_tokens - CONTROL_WORDS, tokens - words))
    return replace(calibration, tokens_per_word=round(ratio, 4), overhead=max(0, round(tokens - words * ratio)))


def with_margin(calibration: Calibration, rulers: list[ProbeResult], longest: int) -> Calibration:
    """With no tokenizer to ask, how far the rulers' counts scatter says how far a prompt's can be off."""
    sizes = [(ruler.request.input_tokens, (ruler.record.input_tokens or 0) - calibration.overhead) for ruler in rulers]
    if all(abs(tokens - words) <= _FIRST_WORD_SLACK for words, tokens in sizes):
        return replace(calibration, margin=max(calibration.margin, _FIRST_WORD_SLACK))
    measured = sum(words for words, _ in sizes)
    ratio = sum(tokens for _, tokens in sizes) / measured
    scatter = sum((tokens - words * ratio) ** 2 / words for words, tokens in sizes) / (len(sizes) - 1)
    # So few rulers can agree by luck. Words that cost extra vary at least about as much as they cost.
    variance = max(scatter, min(abs(ratio - 1), _MOST_ASSUMED_VARIANCE))
    prompt_words = longest / ratio
    deviation = math.sqrt(variance * prompt_words * (1 + prompt_words / measured))  # the ratio is unsure too
    margin = math.ceil(_SIGMAS * deviation) + _FIRST_WORD_SLACK
    return replace(calibration, tokens_per_word=round(ratio, 4), margin=max(calibration.margin, margin))


def follows_prompt(control: ProbeResult, longer: ProbeResult) -> bool:
    """Whether the server's counts grow with the prompt. Some give a constant."""
    added = (longer.record.input_tokens or 0) - (control.record.input_tokens or 0)
    return added >= _FEWEST_TOKENS_PER_WORD * (longer.request.input_tokens - CONTROL_WORDS)


def is_full(answer: ProbeResult) -> bool:
    share = _FULL_COUNTED if answer.record.counted_by_server else _FULL_ESTIMATED
    return (answer.record.output_tokens or 0) >= answer.request.answer_tokens * share


# How to reach the server.


_OWN_HEADERS = ("content-length", "transfer-encoding", "accept-encoding")  # a pasted one would break the framing


def basic_auth(login: str) -> str:
    return "Basic " + b64encode(login.encode()).decode()


def make_target(settings: Settings) -> Target:
    address = parse_url(settings.url, settings.api)
    protocol = protocol_named(settings.api or next(iter(address.apis), DEFAULT.name))
    headers = protocol.headers(settings.api_key) | _headers(settings, address.login)
    secrets = screen_settings(settings).secrets
    if not settings.ray:  # a target travels to its workers, and these must not leave the machine
        secrets += secrets_in_environment(settings)
    if address.login:
        secrets.append(basic_auth(address.login).removeprefix("Basic "))
    return Target(
        base=address.base,
        query=address.query,
        headers=headers,
        cacert=settings.cacert,
        insecure=settings.insecure,
        proxy=settings.proxy,
        secrets=secrets,
    )


def _headers(settings: Settings, login: str | None) -> dict[str, str]:
    headers = {}
    if login:
        headers["authorization"] = basic_auth(login)
    if settings.api_key:
        headers["authorization"] = f"Bearer {settings.api_key}"
    for line in settings.header:
        name, _, value = line.partition(":")
        if name.lower() not in _OWN_HEADERS:
            headers[name.lower()] = value.strip()
    return headers
