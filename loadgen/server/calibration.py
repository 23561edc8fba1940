"""Send the idle server the workload's own samples, and learn from them how it counts and where its limits are."""

from enum import Enum, auto
from itertools import cycle, islice, pairwise
from statistics import fmean
from typing import NoReturn

from msgspec.structs import replace

from loadgen.errors import TooLong, UsageError
from loadgen.model.endpoint import Calibration, Job
from loadgen.model.record import SILENT
from loadgen.model.request import Request
from loadgen.net.client import Http
from loadgen.protocols import bodies
from loadgen.protocols.lengths import lacks_tokens
from loadgen.protocols.table import protocol_named
from loadgen.server.contact import Contact, check_sample, with_longer_limit, with_named_limit
from loadgen.server.discover import stated_window, tokenize
from loadgen.server.probe import (
    CONTROL_TOKENS,
    CONTROL_WORDS,
    ProbeResult,
    follows_prompt,
    is_full,
    with_counts,
    with_margin,
)
from loadgen.workload import prompts
from loadgen.workload.prompts import count
from loadgen.workload.synthetic import batch_of, body_key
from loadgen.workload.workloads import BodyWorkload, Workload

# What each word of a prompt costs, by the server's own tokenizer. It is asked once, and never under load.


_MARK = "7"  # stands between the words. No tokenizer joins a digit to letters.
_MOST_COST = 9  # each is stored as one digit


async def with_word_costs(http: Http, job: Job, counted: list[ProbeResult]) -> Calibration | None:
    """None without a tokenizer route, or if it does not explain how the `counted` prompts were counted."""
    spaced = await _costs(http, job, " ")
    if not spaced:
        return None
    average = round(fmean(map(int, spaced[: len(prompts.WORDS)])), 4)
    # Whether a prompt's first word has a space before it is up to the template and the tokenizer.
    for opening in filter(None, (await _costs(http, job, ""), spaced)):
        bare = replace(job.calibration, overhead=0, tokens_per_word=average, word_costs=spaced, opening_costs=opening)
        overheads = {(solo.record.input_tokens or 0) - count(_words_of(solo), bare) for solo in counted}
        if len(overheads) == 1 and min(overheads) >= 0:
            if set(spaced + opening) == {"1"}:
                bare = replace(bare, word_costs="", opening_costs="")
            return replace(bare, overhead=min(overheads))
    return None


async def _costs(http: Http, job: Job, space: str) -> str:
    """All words go in one text. Its first gap holds no word, and so shows what a mark itself costs."""
    mark = " " + _MARK
    text = mark + mark + "".join(space + word + mark for word in prompts.VOCABULARY)
    tokens = await tokenize(http, job.dialect, text)
    marks = [place for place, token in enumerate(tokens) if token == tokens[-1]]
    if len(marks) != len(prompts.VOCABULARY) + 2:
        return ""
    empty, *gaps = (later - earlier for earlier, later in pairwise(marks))
    costs = [gap - empty for gap in gaps]
    return "".join(map(str, costs)) if all(1 <= cost <= _MOST_COST for cost in costs) else ""


def _words_of(solo: ProbeResult) -> list[str]:
    return bodies.prompt_in(solo.request.body).split()


# Send the idle server the workload's own samples, and learn from them how it counts and where its limits are.


# A prompt that the server counts further off than this is worth a notice.
_MISCOUNT_SHARE = 0.03
_MISCOUNT_TOKENS = 4
_CUT_SHARE = 0.1  # a prompt that is counted this much too low may have been cut
_SMALLEST_CUT = 32  # tokens above a control's count. A count nearer than this is a constant, not a window.
_NEAR_EDGE = 0.8  # of a limit. Below it, no error in counting carries a request past.
_MORE_RULERS = 3  # to see how the counts scatter
_UNSEEN_WORDS = {"images": 4, "tools": 24}  # none takes so little. With tools come the words that ask for a call.
_FRAMING_EVENTS = 4  # that open or close an answer


class LearnedLimit(Exception):
    """The server has shown a limit, so the requests must be built again. `job` knows it."""

    def __init__(self, job: Job, notice: str | None = None) -> None:
        self.job = job
        self.notice = notice


class Examination:
    """One attempt, with the limits that are known so far. Its steps raise `Lesson` on meeting another."""

    def __init__(self, contact: Contact, job: Job, workload: Workload, controls: list[ProbeResult]) -> None:
        self.job = job
        self.workload = workload
        self._contact = contact
        self._prober = contact.supervisor.prober
        self._controls = [solo for solo in controls if solo.answer.usage.input_tokens]
        self._unmeasured = job
        self._own_bytes = isinstance(workload, BodyWorkload)
        self._window_stated = bool(stated_window(contact.settings, workload))

    async def measure(self) -> None:
        """Find how many tokens the server makes of a prompt, and of its tools and images."""
        samples = self.workload.samples(self.job.seed, self.job.endpoint)
        if self._own_bytes or not samples or not self._controls:
            return
        control = self._controls[-1]
        longest = max(map(_written_tokens, samples))
        ruler = await self.prove(self._prober.ruler(self.job, longest))
        self._set(with_counts(self.job.calibration, control, ruler))
        if follows_prompt(control, ruler):
            await self._measure_words(ruler, longest, self._reaches_edge(samples))
            await self._measure_attachments()

    async def _measure_words(self, ruler: ProbeResult, longest: int, near_edge: bool) -> None:
        if not near_edge and self.job.calibration.tokens_per_word == 1:
            return
        if by_tokenizer := await with_word_costs(self._contact.supervisor.http, self.job, [*self._controls, ruler]):
            self._set(by_tokenizer)
        elif near_edge and not self._words_are_tokens(ruler):
            more = [await self.prove(self._prober.ruler(self.job, longest)) for _ in range(_MORE_RULERS)]
            self._set(with_margin(self.job.calibration, [ruler, *more], longest))

    async def _measure_attachments(self) -> None:
        for key, gauge in self.workload.gauges(self.job.seed, self.job.endpoint).items():
            solo = await self.prove(gauge)
            added = max(0, (solo.record.input_tokens or 0) - gauge.input_tokens)
            self._keep_count(key, added)
            what = "tools" if gauge.tool_tokens else "images"
            if added <= _UNSEEN_WORDS[what] * self.job.calibration.tokens_per_word:
                self._contact.recorder.warn(not_counted(what, gauge.kind))
        self.workload.check_fit(self.job.seed, self.job.calibration)

    def _keep_count(self, key: str, tokens: int) -> None:
        calibration = self.job.calibration
        self._set(replace(calibration, measured=calibration.measured | {key: tokens}))

    async def try_samples(self) -> bool:
        """Whether every forced answer was full."""
        answers = []
        for sample in self.workload.samples(self.job.seed, self.job.endpoint):
            own_bytes = sample.body is not None
            solo = await self.prove(sample)
            await self._check_not_cut(solo, own_bytes)
            self._note_count(solo, own_bytes)
            self.job = self.job.speaking(
                protocol_named(self.job.dialect.api).having_read(self.job.dialect, solo.answer)
            )
            if solo.request.forced:
                answers.append(solo)
        await self._try_batch()
        full = not any(lacks_tokens(solo.request, solo.answer, self.job.calibration) for solo in answers)
        self._set(replace(self.job.calibration, event_is_token=bool(answers) and all(map(_event_a_token, answers))))
        return full

    async def _try_batch(self) -> None:
        """A server may limit the inputs of one request."""
        size = self.job.dialect.batch_size
        samples = [each for each in self.workload.samples(self.job.seed, self.job.endpoint) if each.body is None]
        if size > 1 and samples:
            await self.prove(batch_of(list(islice(cycle(samples), size))))

    async def prove(self, request: Request, may_be_refused: bool = True) -> ProbeResult:
        """A request that is refused by a server which stays well teaches a limit, or is the user's to mend."""
        contact = self._contact
        job = self.job
        solo = await contact.send(job, lambda: request)
        if solo.ok:
            return solo
        if request.body is None:
            self._learn(solo)
        if not may_be_refused:
            await contact.fail(job, "sample", solo)
        probe = await contact.supervisor.probe(job)
        if probe.state == "recovered":
            if solo.record.outcome not in SILENT and (await contact.send(job, lambda: request)).ok:
                await contact.fail(job, "sample", solo, "chance", probe)
            check_sample(solo)
        await contact.fail(job, "sample", solo, "request", probe)

    def _learn(self, refused: ProbeResult) -> None:
        job = self._unmeasured
        if dialect := with_longer_limit(job.dialect, refused):
            raise LearnedLimit(job.speaking(dialect))
        known = replace(job.calibration, margin=self.job.calibration.margin)
        if learned := with_named_limit(known, refused, self._window_stated):
            if learned.margin == known.margin:  # it was measured for the limit that has just gone
                learned = replace(learned, margin=job.calibration.margin)
            notice = window_learned(learned.window) if learned.window < known.window else None
            raise LearnedLimit(job.calibrated(learned), notice)

    async def _check_not_cut(self, sample: ProbeResult, own_bytes: bool) -> None:
        """Some servers shorten a prompt and say so only in its count."""
        calibration = self.job.calibration
        built = sample.request.input_tokens
        counted = sample.answer.usage.input_tokens
        if not (counted and self._controls) or counted >= built:
            return
        if calibration.window_known and abs(counted - calibration.window) <= _MISCOUNT_TOKENS < built - counted:
            raise prompt_cut(built, counted)
        least = (self._controls[-1].record.input_tokens or 0) + _SMALLEST_CUT
        # Words that are exactly tokens leave no doubt. Otherwise the count may only be lower than expected.
        exact = calibration.tokens_per_word == 1 or calibration.word_costs
        doubt = _MISCOUNT_TOKENS if exact and not (own_bytes or sample.request.estimated) else _CUT_SHARE * built
        if counted < least or built - counted <= doubt:
            return
        # A prompt with more words than that count can have the same count only if both were cut.
        words = counted + max(CONTROL_WORDS, (built - counted) // 2)
        again = await self.prove(self._prober.of_words(self.job, words))
        if abs((again.record.input_tokens or 0) - counted) <= _MISCOUNT_TOKENS:
            self._cut_to(counted, built, own_bytes)

    def _cut_to(self, window: int, built: int, own_bytes: bool) -> NoReturn:
        if own_bytes or self._window_stated:
            raise prompt_cut(built, window)
        job = self._unmeasured
        calibration = replace(job.calibration, window=window, window_known=True)
        raise LearnedLimit(job.calibrated(calibration), window_by_cut(window))

    def _note_count(self, sample: ProbeResult, own_bytes: bool) -> None:
        calibration = self.job.calibration
        built = sample.request.input_tokens
        counted = sample.record.input_tokens or built
        proven = max(calibration.proven_tokens, counted + sample.request.answer_tokens)
        self._set(replace(calibration, proven_tokens=proven))
        if isinstance(self.workload, BodyWorkload):
            self.workload = self.workload.but(input_tokens=counted)
            return
        if own_bytes:
            self._keep_count(body_key(sample.request.kind), counted)
            return
        self._set(replace(self.job.calibration, margin=max(calibration.margin, counted - built)))
        if not sample.request.estimated and abs(counted - built) > _MISCOUNT_SHARE * built + _MISCOUNT_TOKENS:
            self._contact.recorder.warn(miscounted(built, counted))

    def _reaches_edge(self, samples: list[Request]) -> bool:
        calibration = self.job.calibration
        longest = max(sample.input_tokens for sample in samples)
        if calibration.max_prompt and longest >= _NEAR_EDGE * calibration.max_prompt:
            return True
        return longest + self.workload.longest_answer(calibration.window) >= _NEAR_EDGE * calibration.window

    def _words_are_tokens(self, ruler: ProbeResult) -> bool:
        overhead = (ruler.record.input_tokens or 0) - ruler.request.input_tokens
        return all(control.record.input_tokens == overhead + CONTROL_WORDS for control in self._controls)

    def _set(self, calibration: Calibration) -> None:
        self.job = self.job.calibrated(calibration)


def _written_tokens(sample: Request) -> int:
    """Of loadgen's own text. The rest is a guess so far, which could size a ruler beyond the window."""
    return 0 if sample.body else sample.input_tokens - sample.tool_tokens - sample.image_tokens


def _event_a_token(solo: ProbeResult) -> bool:
    return 0 <= solo.answer.chunks - solo.request.answer_tokens <= _FRAMING_EVENTS


# Whether the server makes an answer as long as it is told to. Neither its name nor a full answer says so.


_BEYOND_TOKENS = 6  # past the answer's own end: more than a miscount, and quick


class Forcing(Enum):
    WORKS = auto()
    IGNORED = auto()
    UNSEEN = auto()  # the model ran to the limit anyway, as base and reasoning models do


async def try_forcing(contact: Contact, job: Job, plain: ProbeResult, forced: ProbeResult) -> Forcing:
    """`plain` and `forced` were sampled, so they can differ by chance. One greedy prompt, sent both ways, cannot."""
    if not (job.dialect.force_field and is_full(forced)):
        return Forcing.IGNORED
    if job.dialect.inputs:  # the model itself declares the field
        return Forcing.WORKS
    control = contact.supervisor.prober.control(job, CONTROL_TOKENS)
    greedy = replace(control, params=control.params | {"temperature": 0})
    by_samples = Forcing.UNSEEN if is_full(plain) else Forcing.WORKS  # for a server that refuses the greedy pair
    free = await _ask(contact, job, greedy)
    if not free.ok:
        return by_samples
    if is_full(free):
        return Forcing.UNSEEN
    limit = (free.record.output_tokens or 0) + _BEYOND_TOKENS
    held = await _ask(contact, job, replace(greedy, forced=True, output_tokens=limit))
    if not held.ok:
        return by_samples
    went_on = (held.record.output_tokens or 0) > limit - _BEYOND_TOKENS / 2
    return Forcing.WORKS if went_on else Forcing.IGNORED


async def _ask(contact: Contact, job: Job, request: Request) -> ProbeResult:
    solo = await contact.send(job, lambda: request)
    if not solo.ok and solo.record.outcome != "rejected":
        await contact.fail(job, "control", solo)
    return solo


def window_learned(window: int) -> str:
    return f"The server refuses more than {window:,} tokens, so that is taken as its context window."


def window_by_cut(window: int) -> str:
    return f"The server silently cuts prompts to {window:,} tokens, so that is taken as its context window."


def miscounted(built: int, counted: int) -> str:
    return f"A prompt built for {built:,} tokens was counted as {counted:,} by the server."


def not_counted(what: str, kind: str) -> str:
    return f"The server counts no tokens for the {what} of {kind}, so its model may never see them."


def prompt_cut(built: int, counted: int) -> UsageError:
    message = (
        f"The server silently cut a prompt of about {built:,} tokens to {counted:,}, so that length is not tested."
    )
    return TooLong(message, "Use shorter prompts, or start the server with a larger context window.")
