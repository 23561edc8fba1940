"""An exchange that has ended, as a record."""

from collections.abc import Callable
from itertools import pairwise
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from loadgen.checks.answers import Answered
from loadgen.checks.table import BY_NAME, checks_for, convict, flaws_in
from loadgen.load.batching import Pressure
from loadgen.masking import Redactor
from loadgen.model.answers import Flaws, LoadEvent
from loadgen.model.endpoint import Calibration, Job
from loadgen.model.record import LONG_STREAM, QUICKEST_TOKEN_MS, SILENT, TOGETHER_MS, Record
from loadgen.model.request import CANARY, Request
from loadgen.net.client import Http
from loadgen.protocols import bodies
from loadgen.protocols.answer import Answer, Choice
from loadgen.protocols.faults import is_too_long, limits_in, numbers_in, telling_headers
from loadgen.protocols.lengths import output_tokens
from loadgen.protocols.reader import Ending, Reader
from loadgen.text import clip, clip_middle

# When an answer's tokens came. Each choice is timed by itself, since they arrive interleaved.


_TOGETHER_S = TOGETHER_MS / 1000
_CHUNKS_LOOKED_AT = 32  # so that a long answer costs no more than a short one
_CHUNKS_PER_BREAK = 12  # a proxy's buffer holds more than this, and an engine's step makes fewer
_SHORTEST_HOLD_MS = 30  # below this, a wait may be only the machine's scheduling


def time_tokens(record: Record, answer: Answer, start: float) -> None:
    choices = [choice for choice in answer.choices.values() if choice.stamps]
    if not choices:
        return
    record.ttft_ms = round((min(choice.stamps[0] for choice in choices) - start) * 1000, 3)
    if answered := [choice.first_answer_at for choice in choices if choice.first_answer_at is not None]:
        record.first_answer_ms = round((min(answered) - start) * 1000, 3)
    record.tpot_ms = _tpot_ms(choices, record.output_tokens or 0, answer.usage.reasoning_tokens or 0)


def token_gaps(answer: Answer) -> list[float]:
    return [
        (later - earlier) * 1000 for choice in answer.choices.values() for earlier, later in pairwise(choice.stamps)
    ]


def is_bunched(record: Record, answer: Answer, unbatched: int | None = None) -> bool:
    """Whether its tokens arrived together, after a wait in which they could have been made. A batch shows nothing."""
    stamps = answer.first.stamps[:_CHUNKS_LOOKED_AT][:unbatched]
    if len(stamps) < LONG_STREAM:
        return False
    breaks = sum(later - earlier > _TOGETHER_S for earlier, later in pairwise(stamps))
    if breaks > len(stamps) // _CHUNKS_PER_BREAK:
        return False
    return (record.latency_ms or 0.0) >= max(_SHORTEST_HOLD_MS, len(answer.first.stamps) * QUICKEST_TOKEN_MS)


def _tpot_ms(choices: list[Choice], tokens: int, reasoning_tokens: int) -> float | None:
    """Reasoning may be hidden or only summarised. Where it was counted and did not all stream, it is left out."""
    skips = [0] * len(choices)
    if 2 * sum(choice.thoughts for choice in choices) < reasoning_tokens <= tokens:
        tokens -= reasoning_tokens
        skips = [choice.thoughts for choice in choices]
    timed = [choice.stamps[skip:] for choice, skip in zip(choices, skips, strict=True)]
    spans = [stamps[-1] - stamps[0] for stamps in timed if len(stamps) > 1]
    steps = tokens - len(choices)
    if not spans or steps < 1:
        return None
    return round(sum(spans) * 1000 / steps, 4)


# What the exchanges of one trial share.


if TYPE_CHECKING:
    from loadgen.load.exchange import Exchange

_ADVANCE_CACHE_S = 0.05  # thousands may time out together, and each would look at all the others


class Sender:
    def __init__(
        self, job: Job, http: Http, emit: Callable[[LoadEvent], None], trial: int = 0, batches: bool | None = False
    ) -> None:
        self.job = job
        self.http = http
        self.emit = emit
        self.trial = trial
        self.redact = Redactor(job.target.secrets)
        self.checks = checks_for(job)
        self.idle_answers = {canary.request.body: canary.idle for canary in job.canaries}
        self.open: set[Exchange] = set()
        self.pressure = Pressure(batches, job.calibration)
        self.last_ok_at = 0.0
        self._looked_at = 0.0
        self._advanced_at = 0.0

    def advanced_at(self) -> float:
        """When any request last got a token."""
        now = monotonic()
        if now - self._looked_at > _ADVANCE_CACHE_S:
            times = [exchange.reader.answer.progress_at or 0.0 for exchange in self.open]
            self._looked_at = now
            self._advanced_at = max([self.last_ok_at, *times])
        return self._advanced_at


# Why a request that failed says nothing against the server.


_MISCOUNT = 1.1  # a server that counts a synthetic prompt further above our count than this is counting something else


def excuse_for(reader: Reader, ending: Ending, slow: bool, calibration: Calibration) -> str | None:
    """`slow`: it timed out on a server that kept working."""
    if ending.outcome == "timeout":
        return "slow" if slow else None
    if reader.hit_quota():
        return "quota"
    if ending.outcome == "rejected" and _was_too_long(reader.request, ending.error or "", calibration):
        return "too_long"
    return None


def _was_too_long(request: Request, error: str, calibration: Calibration) -> bool:
    """An error that cites a limit which this request keeps is not excused: the mixed-batch bug looks like that."""
    if not is_too_long(error):
        return False
    if (request.own_text or request.estimated) and not request.fits:
        return _was_underestimated(request, error, calibration)
    if calibration.window_known:
        may_be_off = calibration.margin > 0 and not calibration.word_costs
        return may_be_off and overshoot(request, error, calibration) > 0
    # Preflight cannot meet a window that only a later turn or a longer answer reaches.
    window = limits_in(error).window
    return window is not None and 0 < calibration.proven_tokens <= window < request.tokens


def overshoot(request: Request, error: str, calibration: Calibration) -> int:
    """How far past the window a request went that was built to fit, by the count in its refusal."""
    window = calibration.window
    if limits_in(error).window != window or request.tokens > window:
        return 0
    counts = [number for number in numbers_in(error) if window < number <= request.tokens * _MISCOUNT]
    return min(counts, default=window) - window


def _was_underestimated(request: Request, error: str, calibration: Calibration) -> bool:
    """The length of a user's own text is a guess, as is that of tools and images."""
    if not calibration.window_known:
        return True
    most = len(request.body or b"")  # no token is shorter than a byte
    if calibration.max_prompt and limits_in(error).prompt:
        return most > calibration.max_prompt
    return str(calibration.window) in error and most + request.answer_tokens > calibration.window


# An exchange that has ended, as a record.


_ERROR_KEPT = 4000  # characters: a stack trace fits, and an echoed prompt does not fill the journal
_ERROR_END_KEPT = 500  # of those. After a long trace or prompt comes the cause.
_FINISH_KEPT = 100


class Course(NamedTuple):
    """How an exchange went on the wire. Times are on the monotonic clock."""

    intended: float | None
    start: float
    end: float
    sent: bool
    reused: bool
    resent: bool
    ending: Ending
    slow: bool  # it timed out on a server that kept working
    unbatched: int | None  # the chunks that came before any lay unread


def make_record(sender: Sender, reader: Reader, course: Course) -> Record:
    job = sender.job
    request = reader.request
    ending = course.ending
    outcome = ending.outcome
    record = Record(
        trial=sender.trial,
        index=request.index,
        turn=request.turn,
        kind=request.kind,
        varied=request.varied,
        start_s=round(course.start - job.origin, 6),
        end_s=round(course.end - job.origin, 6),
        outcome=outcome,
        status=reader.status or None,
        stream=bool(request.stream),
        reused=course.reused,
        resent=course.resent,
        clipped=request.clipped,
        asked_input_tokens=request.input_tokens,
        asked_output_tokens=request.output_tokens,
    )
    if ending.error:
        record.error = clip_middle(sender.redact.in_error(ending.error), _ERROR_KEPT, _ERROR_END_KEPT)
        record.check = ending.check
        record.excuse = excuse_for(reader, ending, course.slow, job.calibration)
        record.headers = telling_headers(reader.headers, sender.redact)
    if course.intended is not None:
        record.intended_s = round(course.intended - job.origin, 6)
    _count(record, reader, sender)
    _time(record, reader, course)
    if job.dialect.decoupled and record.stream and reader.streamed:  # only a stream shows when its tokens came
        time_tokens(record, reader.answer, course.start)
        record.bunched = outcome == "ok" and is_bunched(record, reader.answer, course.unbatched)
    return record


def _count(record: Record, reader: Reader, sender: Sender) -> None:
    answer = reader.answer
    record.input_tokens = answer.usage.input_tokens or reader.request.input_tokens
    record.output_tokens = output_tokens(answer)
    record.cached_tokens = answer.usage.cached_tokens
    calls = sum(len(choice.calls) for choice in answer.choices.values())
    if calls or reader.request.params.get("tools"):
        record.tool_calls = calls
    if answer.is_counted:
        record.token_source = "server"
    if answer.first.finish:
        record.finish_reason = clip(sender.redact(answer.first.finish), _FINISH_KEPT)


def _time(record: Record, reader: Reader, course: Course) -> None:
    if course.sent:
        record.latency_ms = round((course.end - course.start) * 1000, 3)
    if record.outcome in SILENT or record.outcome == "cancelled":
        record.silent_s = round(course.end - (reader.answer.progress_at or course.start), 3)


def check_answer(record: Record, reader: Reader, sender: Sender) -> Flaws:
    """Gives what is only a suspicion. An answer that was cut short has failed already, unless worse is certain."""
    if not sender.checks or record.outcome not in ("ok", "truncated"):
        return {}
    request = reader.request
    idle = sender.idle_answers.get(request.body) if request.kind == CANARY else None
    answered = Answered(request, bodies.wishes_of(request, sender.job.dialect), reader.answer, sender.job.seed, idle)
    flaws = flaws_in(answered, sender.checks, sender.redact)
    if record.check == "empty" and "empty" in flaws:  # short of a forced length, but it may be a habit
        record.outcome = "ok"
        record.error = record.check = record.headers = None
    for name, excerpt in flaws.items():
        if BY_NAME[name].certain:
            convict(record, BY_NAME[name], excerpt)
    return flaws if record.outcome == "ok" else {}
