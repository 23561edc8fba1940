"""Sends a plan, with new words each time, and remembers what the server has had since it started."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count

from msgspec.structs import replace

from loadgen.commands.hunt.edits import prompt_tokens, with_opening
from loadgen.commands.hunt.failures import Observation, SpecResult, symptoms_of
from loadgen.model.executor import Executor, ServerCheck, WaveResult, WaveTimeouts
from loadgen.model.record import BROKEN, SILENT, Record
from loadgen.model.request import Request
from loadgen.model.spec import Plan, RequestSpec, Wave
from loadgen.workload.features.feature import RequestDraft, Scope
from loadgen.workload.features.table import draft_of, spec_like
from loadgen.workload.features.writing import Place, write

# How long the server should take. It sizes episodes, and tells a hang from hard work.


QUICKEST_S = 1.0  # a shorter silence is not even worth a suspicion
# Work may take this many times as long as expected before a silence counts. A prefill's time is the better known.
_PREFILL_TIMES = 4
_DECODE_TIMES = 10
_QUICK_SHARE = 0.3  # of that allowance, where a hang is known and only sought again
_SILENCE_TIMES = 2  # the longest that ended well
_TOTAL_TIMES = 10
_FIRST_WEIGHT = 3.0  # of what the first wave shows, against the guess
_LEARNING = 0.2  # the weight of the newest wave, once there have been a few
_LEAST_CROWDING = 0.01
_BRIEF_TOKENS = 4


class LatencyModel:
    def __init__(self, scope: Scope) -> None:
        calibration = scope.endpoint.calibration
        self._scope = scope
        self._first_s = calibration.idle_ttft_s
        self._token_s = calibration.idle_tpot_s
        self._prompt_token_s = calibration.idle_ttft_s / scope.small.prompt  # at worst, until it has been measured
        self._context_s = 0.0  # what each token of context adds to the time of every later one
        self.ends_briefly = False  # asked for one word, the model gives no more
        self._crowding = 1.0  # the share of its own time that each further request adds to a wave. 1 is a queue.
        self._weight = _FIRST_WEIGHT
        self._longest_silence_s = 0.0

    def alone_s(self, draft: RequestDraft) -> float:
        tokens = draft.answer
        if draft.brief and self.ends_briefly:
            tokens = _BRIEF_TOKENS
        elif draft.hang_up_tokens is not None or draft.hang_up_s is not None:
            tokens = min(tokens, self._scope.long_answer)
        return self._first_s + draft.inputs * draft.prompt * self._prompt_token_s + self._decode_s(draft.prompt, tokens)

    def wave_s(self, wave: Wave) -> float:
        drafts = [draft_of(spec, self._scope) for spec in wave]
        waiting_s = max(draft.at + (draft.read_pause_s or 0) for draft in drafts)
        return waiting_s + self._together_s(map(self.alone_s, drafts))

    def plan_s(self, plan: Plan) -> float:
        return plan.times * sum(map(self.wave_s, plan.waves))

    def learn_alone(self, record: Record) -> None:
        """From ever longer prompts on the idle server."""
        prompt = record.asked_input_tokens
        decode_s = self._token_s * (record.output_tokens or 0)
        waited_s = record.ttft_ms / 1000 if record.ttft_ms else (record.latency_ms or 0) / 1000 - decode_s
        self._prompt_token_s = max(0.0, waited_s - self._first_s / 2) / prompt
        if record.tpot_ms and prompt >= self._scope.long_prompt:
            self._context_s = max(0.0, record.tpot_ms / 1000 - self._token_s) / prompt

    def learn(self, wave: Wave, answers: WaveResult) -> None:
        """From a wave that ended well."""
        drafts = [draft_of(spec, self._scope) for spec in wave]
        times = [self.alone_s(draft) for draft in drafts]
        unexplained_s = answers.longest_silence_s - self.silent_work_s([heard.request for heard in answers.results])
        self._longest_silence_s = max(self._longest_silence_s, unexplained_s)
        others_s = sum(times) - max(times)
        if others_s > max(times):
            crowding = (answers.seconds - max(times) - max(draft.at for draft in drafts)) / others_s
            self._weight = max(_LEARNING, self._weight / (1 + self._weight))
            self._crowding += self._weight * (max(_LEAST_CROWDING, crowding) - self._crowding)

    def patience(self, wave: Wave, hang_s: float, quick: bool) -> WaveTimeouts:
        """`hang_s`: the silence that is a hang on a server with nothing to do."""

        def silence_s(waiting: Sequence[Request]) -> float:
            return self.wait_s(self.silent_work_s(waiting), hang_s, quick)

        return WaveTimeouts(silence_s, hang_s + _TOTAL_TIMES * self.wave_s(wave))

    def backlog_s(self, abandoned: Sequence[Request]) -> float:
        """Some servers finish work that was hung up on, and a probe waits behind it."""
        return self._work_s(abandoned, decoded=abandoned)

    def wait_s(self, work_s: float, hang_s: float, quick: bool) -> float:
        if quick:
            return min(hang_s, QUICKEST_S + _SILENCE_TIMES * self._longest_silence_s) + _QUICK_SHARE * work_s
        return max(hang_s, _SILENCE_TIMES * self._longest_silence_s) + work_s

    def silent_work_s(self, waiting: Sequence[Request]) -> float:
        pause_s = max((request.read_pause_s or 0 for request in waiting), default=0)
        return pause_s + self._work_s(waiting, decoded=[request for request in waiting if not request.stream])

    def _work_s(self, prefilled: Sequence[Request], decoded: Sequence[Request]) -> float:
        """Prefills never overlap for free, however well tokens do."""
        prefill_s = self._prompt_token_s * sum(request.input_tokens for request in prefilled)
        decode_s = self._together_s(self._decode_s(request.input_tokens, request.answer_tokens) for request in decoded)
        return _PREFILL_TIMES * prefill_s + _DECODE_TIMES * (self._first_s + decode_s)

    def _decode_s(self, prompt: int, tokens: int) -> float:
        return tokens * (self._token_s + self._context_s * (prompt + tokens / 2))

    def _together_s(self, alone_s: Iterable[float]) -> float:
        times = list(alone_s)
        longest_s = max(times, default=0.0)
        return longest_s + self._crowding * (sum(times) - longest_s)


# Sends a plan, with new words each time, and remembers what the server has had since it started.


# A history is sent again whole, and stored whole, so it is bounded.
LONGEST_HISTORY = 20_000  # requests
MOST_TOKENS = 4_000_000
CLEAR_HANG_S = 5.0  # a healthy server may pause for a few seconds, to collect garbage or to compile
_PATIENT_TIMES = 4  # the usual wait
_MOST_UNPLANNED = 8
_CLOSING_S = 2.0  # for a probe and the reports, after the last wait


class Waiting(Enum):
    QUICK = auto()  # a hang is known already, and only sought again
    USUAL = auto()
    PATIENT = auto()


@dataclass(frozen=True)
class Attempt:
    plan: Plan  # as far as it was sent
    results: list[SpecResult]
    server_check: ServerCheck | None  # None if there was no need to probe
    failures: list[Observation]
    seconds: float
    silent_s: float  # the longest that a healthy server might keep these requests waiting
    quick: bool  # it waited too briefly to call a hang, unless that is a known one


class History:
    """The latest waves that this server has had."""

    def __init__(self, scope: Scope, since_s: float) -> None:
        self.since_s = since_s
        self.requests = 0  # also those that have been forgotten
        self.waves: deque[Wave] = deque()
        self._scope = scope
        self._plans = 0
        self._kept = 0
        self._tokens = 0

    def begin_plan(self) -> None:
        """Each plan had an opening of its own, and must have when they are all sent again as one."""
        self._plans += 1

    def add(self, wave: Wave) -> None:
        self.requests += len(wave)
        self.waves.append(tuple(map(with_opening(self._plans), wave)))
        self._count(wave, 1)
        while len(self.waves) > 1 and (self._kept > LONGEST_HISTORY or self._tokens > MOST_TOKENS):
            self._count(self.waves.popleft(), -1)

    def _count(self, wave: Wave, sign: int) -> None:
        self._kept += sign * len(wave)
        self._tokens += sign * prompt_tokens(wave, self._scope)


class PlanRunner:
    def __init__(self, executor: Executor, scope: Scope, first_index: int, hang_s: float, end_s: float) -> None:
        """`hang_s`: the silence that is a hang, on a server with nothing to do."""
        self.executor = executor
        self.scope = scope
        self.latency = LatencyModel(scope)
        self.history = History(scope, executor.now())
        self.end_s = end_s
        self.on_wave: Callable[[Wave], None] = lambda wave: None
        self.on_fresh: Callable[[], None] = lambda: None
        self.hang_s = hang_s
        self.unplanned_failures: deque[Attempt] = deque(
            maxlen=_MOST_UNPLANNED
        )  # failures that are still to be followed up
        self._indexes = count(first_index)

    @property
    def left_s(self) -> float:
        return self.end_s - self.executor.now()

    async def ready(self, fresh: bool = False) -> None:
        if await self.executor.ready(fresh):
            self.history = History(self.scope, self.executor.now())
            self.on_fresh()

    async def attempt(self, plan: Plan, waiting: Waiting = Waiting.USUAL, probed: bool = True) -> Attempt:
        """Once, whatever its `times`. Unless `probed`, a good answer will do."""
        quick = waiting is Waiting.QUICK
        await self.ready()
        began_s = self.executor.now()
        group = next(self._indexes)
        self.history.begin_plan()
        results: list[SpecResult] = []
        waves: list[Wave] = []
        silent_s = 0.0
        for wave in plan.waves:
            requests = [write(draft_of(spec, self.scope), Place(next(self._indexes), group)) for spec in wave]
            requests[0] = replace(requests[0], waits=bool(waves))
            last = await self._send(wave, requests, waiting)
            results += last
            waves.append(wave)
            silent_s = max(silent_s, self.latency.wait_s(self.latency.silent_work_s(requests), 0.0, quick=False))
            if self._may_be_lost(last):
                break
        seconds = self.executor.now() - began_s
        server_check = None
        if probed or any(result.record.outcome != "ok" for result in last):
            server_check = await self._probe(results, quick)
        shown = symptoms_of(results, server_check, self.executor.counts)
        return Attempt(Plan(tuple(waves)), results, server_check, shown, seconds, silent_s, quick)

    async def send_alone(self, spec: RequestSpec) -> Attempt:
        return await self.attempt(Plan(((replace(spec, at=0.0),),)), probed=False)

    async def resend(self, result: SpecResult) -> SpecResult | None:
        """The very same bytes, by themselves. None if they got no answer to judge."""
        await self.ready()
        request = replace(result.request, at=0.0, waits=False)
        results = await self._send((replace(result.spec, at=0.0),), [request], Waiting.USUAL)
        if results and results[0].is_answered:
            return results[0]
        await self._probe(results, quick=True)
        return None

    async def after_others(self, plan: Plan) -> None:
        """A script has sent this, and may have left the server in any state."""
        for wave in plan.waves * plan.times:
            self.history.add(wave)
            self.on_wave(wave)
        await self._probe([], quick=True)

    def add_unplanned_failure(self, result: SpecResult, server_check: ServerCheck) -> None:
        """Take the failure of a request that was part of no plan, such as a probe, as if its recipe had been sent."""
        shown = symptoms_of([result], server_check, self.executor.counts)
        seconds = result.record.end_s - result.record.start_s
        self.unplanned_failures.append(
            Attempt(Plan(((result.spec,),)), [result], server_check, shown, seconds, 0.0, quick=False)
        )

    async def _send(self, wave: Wave, requests: list[Request], waiting: Waiting) -> list[SpecResult]:
        self.history.add(wave)
        self.on_wave(wave)
        patience = self.latency.patience(wave, self._sure_s, waiting is Waiting.QUICK)
        answers = await self.executor.send(requests, _longer(patience) if waiting is Waiting.PATIENT else patience)
        specs = {request.index: spec for request, spec in zip(requests, wave, strict=True)}
        results = [SpecResult(specs[each.request.index], *each) for each in answers.results]
        if all(result.record.outcome in ("ok", "cancelled") for result in results):
            self.latency.learn(wave, answers)
        return results

    async def _probe(self, results: list[SpecResult], quick: bool) -> ServerCheck:
        hung = any(result.record.outcome in SILENT for result in results)  # then the long wait has been made
        abandoned = [result.request for result in results if result.record.outcome == "cancelled" and not hung]
        wait_s = self.latency.wait_s(self.latency.backlog_s(abandoned), self._sure_s, quick or hung)
        server_check = await self.executor.probe(wait_s)
        for heard in server_check.failed_probes:
            self.add_unplanned_failure(SpecResult(spec_like(heard.request, self.scope), *heard), server_check)
        return server_check

    def _may_be_lost(self, results: list[SpecResult]) -> bool:
        failed = [result.record for result in results if self.executor.counts(result.record) and not result.is_doubtful]
        return len(failed) == len(results) or any(record.outcome in BROKEN | SILENT for record in failed)

    @property
    def _sure_s(self) -> float:
        """A hang in the last seconds must not pass for want of time to wait."""
        return min(self.hang_s, max(CLEAR_HANG_S, self.left_s - _CLOSING_S))


def _longer(patience: WaveTimeouts) -> WaveTimeouts:
    return WaveTimeouts(lambda waiting: _PATIENT_TIMES * patience.silence_s(waiting), _PATIENT_TIMES * patience.total_s)
