"""Send the idle server the workload's own samples, and learn from them how it counts and where its limits are."""

from itertools import cycle, islice
from typing import NoReturn

from msgspec.structs import replace

from loadgen.model.endpoint import Calibration
from loadgen.model.job import Job
from loadgen.model.record import SILENT
from loadgen.model.request import Request
from loadgen.protocols.lengths import lacks_tokens
from loadgen.protocols.table import protocol_named
from loadgen.report.words import notices, refusals
from loadgen.server import calibrate
from loadgen.server.agree import stated_window
from loadgen.server.contact import Contact
from loadgen.server.lessons import with_longer_limit, with_named_limit
from loadgen.server.mistakes import check_sample
from loadgen.server.probe import CONTROL_WORDS, Solo
from loadgen.server.words import with_word_costs
from loadgen.workload.batches import batch_of
from loadgen.workload.body_kinds import body_key
from loadgen.workload.workloads import BodyWorkload, Workload

# A prompt that the server counts further off than this is worth a notice.
_MISCOUNT_SHARE = 0.03
_MISCOUNT_TOKENS = 4
_CUT_SHARE = 0.1  # a prompt that is counted this much too low may have been cut
_SMALLEST_CUT = 32  # tokens above a control's count. A count nearer than this is a constant, not a window.
_NEAR_EDGE = 0.8  # of a limit. Below it, no error in counting carries a request past.
_MORE_RULERS = 3  # to see how the counts scatter
_UNSEEN_WORDS = {"images": 4, "tools": 24}  # none takes so little. With tools come the words that ask for a call.
_FRAMING_EVENTS = 4  # that open or close an answer


class Lesson(Exception):
    """The server has shown a limit, so the requests must be built again. `job` knows it."""

    def __init__(self, job: Job, notice: str | None = None) -> None:
        self.job = job
        self.notice = notice


class Examination:
    """One attempt, with the limits that are known so far. Its steps raise `Lesson` on meeting another."""

    def __init__(self, contact: Contact, job: Job, workload: Workload, controls: list[Solo]) -> None:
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
        self._set(calibrate.with_counts(self.job.calibration, control, ruler))
        if calibrate.follows_prompt(control, ruler):
            await self._measure_words(ruler, longest, self._reaches_edge(samples))
            await self._measure_attachments()

    async def _measure_words(self, ruler: Solo, longest: int, near_edge: bool) -> None:
        if not near_edge and self.job.calibration.tokens_per_word == 1:
            return
        if by_tokenizer := await with_word_costs(self._contact.supervisor.http, self.job, [*self._controls, ruler]):
            self._set(by_tokenizer)
        elif near_edge and not self._words_are_tokens(ruler):
            more = [await self.prove(self._prober.ruler(self.job, longest)) for _ in range(_MORE_RULERS)]
            self._set(calibrate.with_margin(self.job.calibration, [ruler, *more], longest))

    async def _measure_attachments(self) -> None:
        for key, gauge in self.workload.gauges(self.job.seed, self.job.endpoint).items():
            solo = await self.prove(gauge)
            added = max(0, (solo.record.input_tokens or 0) - gauge.input_tokens)
            self._keep_count(key, added)
            what = "tools" if gauge.tool_tokens else "images"
            if added <= _UNSEEN_WORDS[what] * self.job.calibration.tokens_per_word:
                self._contact.recorder.warn(notices.not_counted(what, gauge.kind))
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

    async def prove(self, request: Request, may_be_refused: bool = True) -> Solo:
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

    def _learn(self, refused: Solo) -> None:
        job = self._unmeasured
        if dialect := with_longer_limit(job.dialect, refused):
            raise Lesson(job.speaking(dialect))
        known = replace(job.calibration, margin=self.job.calibration.margin)
        if learned := with_named_limit(known, refused, self._window_stated):
            if learned.margin == known.margin:  # it was measured for the limit that has just gone
                learned = replace(learned, margin=job.calibration.margin)
            notice = notices.window_learned(learned.window) if learned.window < known.window else None
            raise Lesson(job.calibrated(learned), notice)

    async def _check_not_cut(self, sample: Solo, own_bytes: bool) -> None:
        """Some servers shorten a prompt and say so only in its count."""
        calibration = self.job.calibration
        built = sample.request.input_tokens
        counted = sample.answer.usage.input_tokens
        if not (counted and self._controls) or counted >= built:
            return
        if calibration.window_known and abs(counted - calibration.window) <= _MISCOUNT_TOKENS < built - counted:
            raise refusals.prompt_cut(built, counted)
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
            raise refusals.prompt_cut(built, window)
        job = self._unmeasured
        calibration = replace(job.calibration, window=window, window_known=True)
        raise Lesson(job.calibrated(calibration), notices.window_by_cut(window))

    def _note_count(self, sample: Solo, own_bytes: bool) -> None:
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
            self._contact.recorder.warn(notices.miscounted(built, counted))

    def _reaches_edge(self, samples: list[Request]) -> bool:
        calibration = self.job.calibration
        longest = max(sample.input_tokens for sample in samples)
        if calibration.max_prompt and longest >= _NEAR_EDGE * calibration.max_prompt:
            return True
        return longest + self.workload.longest_answer(calibration.window) >= _NEAR_EDGE * calibration.window

    def _words_are_tokens(self, ruler: Solo) -> bool:
        overhead = (ruler.record.input_tokens or 0) - ruler.request.input_tokens
        return all(control.record.input_tokens == overhead + CONTROL_WORDS for control in self._controls)

    def _set(self, calibration: Calibration) -> None:
        self.job = self.job.calibrated(calibration)


def _written_tokens(sample: Request) -> int:
    """Of loadgen's own text. The rest is a guess so far, which could size a ruler beyond the window."""
    return 0 if sample.body else sample.input_tokens - sample.tool_tokens - sample.image_tokens


def _event_a_token(solo: Solo) -> bool:
    return 0 <= solo.answer.chunks - solo.request.answer_tokens <= _FRAMING_EVENTS
