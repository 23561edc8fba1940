"""The bench on a real server: each trial is sent, probed and judged here, once."""

import math
import os
from time import monotonic

import anyio
import psutil
from msgspec.structs import replace

from loadgen.config.options import AUTO, Settings
from loadgen.errors import Inconclusive, StopReason
from loadgen.model.endpoint import Job
from loadgen.model.events import TrialEnd, TrialStart
from loadgen.model.executor import TrialResult
from loadgen.model.failure import Aftermath, Occurrence
from loadgen.model.judgement import Judgement
from loadgen.model.record import Record
from loadgen.model.request import BLOCK, Request, Source
from loadgen.model.signature import request_signature
from loadgen.model.summary import DECIDED
from loadgen.model.trial import PAUSED, RAMP_PHASES, SINGLE, Forecast, Trial
from loadgen.report.failures import trial_failure
from loadgen.report.summary import trial_summary
from loadgen.server.metrics import load_parser
from loadgen.session.recheck import PendingRecords
from loadgen.session.sending import Sending, StopRule, usual_rule
from loadgen.session.session import Session
from loadgen.store.state import RunState
from loadgen.store.trial import BUSY_CPU, TrialStats
from loadgen.units import plural, show_duration
from loadgen.verdict.ramp import axis_of, judge_in_run, may_not_repeat
from loadgen.verdict.trial import failure_is_certain
from loadgen.workload.synthetic import Synthetic, stretched, without_limits

# --workers auto: when loadgen itself was the limit and cores were free, the trial goes again with more processes.


_OUR_LIMITS = (StopReason.CLIENT_SATURATED, StopReason.LEVEL_NOT_REACHED, StopReason.IN_FLIGHT_CAP)
_LEAST_FREE_CORES = 0.4  # less would hardly pay for the coordinator
_MOST_GROWTH = 4  # times, at one go
_LONGEST_UNASKED_S = 300  # a longer run would overrun the time that was planned for it


class IdleCores:
    """How many the machine has left unused since this was made."""

    def __init__(self) -> None:
        self._began = monotonic()
        self._idle_s = psutil.cpu_times().idle

    def mean(self) -> float:
        return float(psutil.cpu_times().idle - self._idle_s) / (monotonic() - self._began)


def more_workers(
    settings: Settings, trial_stats: TrialStats, judgement: Judgement, now: int, free_cores: float
) -> int | None:
    """How many to try again with. `now`: the processes that have sent so far."""
    was_the_limit = (
        judgement.verdict == "inconclusive" and judgement.reason in _OUR_LIMITS and trial_stats.cpu >= BUSY_CPU
    )
    if not (was_the_limit and _may_repeat(settings, trial_stats)) or free_cores < _LEAST_FREE_CORES:
        return None
    count = min(now + max(1, round(free_cores)), _MOST_GROWTH * now, _usable_cores())
    return count if count > now else None


def _may_repeat(settings: Settings, trial_stats: TrialStats) -> bool:
    """A soak and a recording have their own time. A run of a file would go on with other rows."""
    if settings.ray or settings.workers not in (None, AUTO):
        return False
    if trial_stats.phase in RAMP_PHASES:
        return True
    is_brief = settings.workers == AUTO or trial_stats.seconds <= _LONGEST_UNASKED_S
    return trial_stats.phase == SINGLE and is_brief and not settings.data


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


# The bench on a real server: each trial is sent, probed and judged here, once.


_FRESH_RESTARTS = 2  # even a server that stays up is restarted for the retest and the confirmation


class ServerExecutor:
    def __init__(self, session: Session, job: Job, in_order: bool = False, most_trials: int | None = None) -> None:
        """`in_order`: the requests are a file's rows, so each trial goes on where the last one stopped."""
        self.job = job
        self._session = session
        self._supervisor = session.supervisor
        self._state = session.recorder.state
        self._in_order = in_order
        self._most_trials = most_trials
        spent = self._state.totals()
        self._tokens_left = (session.settings.max_total_tokens or math.inf) - spent.input_tokens - spent.output_tokens

    @property
    def can_restart(self) -> bool:
        return self._supervisor.may_restart

    async def run(self, trial: Trial, source: Source, stop_rule: StopRule | None = None) -> TrialResult:
        """A trial that has a number is a further stretch of that one."""
        session = self._session
        repeats = None
        while True:
            idle = IdleCores()
            result = await self._run(trial, source, stop_rule, repeats)
            repeats = result.start.trial
            now = len(session.pool.links) or 1
            count = more_workers(session.settings, self._state.trials[repeats], result.judgement, now, idle.mean())
            if not count:
                return result
            session.recorder.warn(more_workers_notice(repeats, count))
            await session.pool.hire(count, ray=None)

    async def _run(self, trial: Trial, source: Source, stop_rule: StopRule | None, repeats: int | None) -> TrialResult:
        if self._most_trials and len(self._state.trials) >= self._most_trials:
            raise out_of_trials(self._most_trials)
        if not await self._supervisor.recover(self.job, trial.fresh):
            raise self._supervisor.not_recovered()
        if trial.length:
            source = self._at_length(source, trial.length)
        trial = self._begin(trial, repeats)
        rule = stop_rule or usual_rule(trial, self._state.rules)
        pending = PendingRecords(self._session, self.job, trial)
        errors: list[Record] = []
        try:
            while rest := await self._stretch(trial, source, rule, pending, errors):
                trial = self._begin(rest)
            await self._probe(self._end_of(trial))
        finally:  # a trial that was interrupted still has its incident and its row
            result = self._conclude(trial, self._end_of(trial), errors)
        if result.end.stopped == StopReason.MAX_TOTAL_TOKENS:
            raise out_of_tokens()
        return result

    def _at_length(self, source: Source, tokens: int) -> Source:
        assert isinstance(source, Synthetic)
        self.job = self.job.calibrated(without_limits(source.calibration))
        return stretched(source, axis_of(self._state), tokens)

    async def _stretch(
        self, trial: Trial, source: Source, rule: StopRule, pending: PendingRecords, errors: list[Record]
    ) -> Trial | None:
        """Gives what is left of the trial, if it was paused for an inquest."""
        began = monotonic()
        sending = Sending(self._session, self.job, trial, source, rule, self._tokens_left, pending)
        rest = None
        try:
            paused = (await sending.run()).stopped == PAUSED
            self._tokens_left = sending.tokens_left
            await anyio.lowlevel.checkpoint()
            if pending.has_suspects and await self._is_worth_examining(trial):
                await pending.examine(self._spend, paused)
            if paused:
                rest = trial.less(sending.ended, monotonic() - began)
        finally:
            if pending.has_suspects:
                sending.release(is_over=not rest)
            errors += sending.errors
        return rest if self._end_of(trial).stopped == PAUSED else None

    async def _is_worth_examining(self, trial: Trial) -> bool:
        """Not where the trial has its result already, or the server is in no state to tell."""
        one_is_enough = trial.stop_at_failure or trial.phase.recorded
        if one_is_enough and failure_is_certain(self._state.trials[trial.number], self._state.rules):
            return False
        return not (await self._supervisor.probe(self.job, after_failure=False)).failed

    def _spend(self, request: Request) -> None:
        self._tokens_left -= request.tokens
        if self._tokens_left < 0:
            raise out_of_tokens()

    def _end_of(self, trial: Trial) -> TrialEnd:
        return self._state.trials[trial.number].end or TrialEnd(trial=trial.number, stopped=StopReason.INTERRUPTED)

    def earlier_results(self) -> list[TrialResult]:
        """Of the trials that a resumed run had finished."""
        results = []
        for trial_stats in self._state.standing:
            end = trial_stats.end or TrialEnd(
                trial=trial_stats.start.trial, sent=trial_stats.stats.requests
            )  # killed, having failed
            results.append(_result(self._state, trial_stats, end, []))
        return [each for each in results if each.judgement.verdict in DECIDED or each.judgement.is_narrow_miss]

    def announce(self, forecast: Forecast) -> None:
        """Say what is still to come, if it can come."""
        supervisor = self._supervisor
        restarts = 0
        if supervisor.may_restart:
            restarts = _FRESH_RESTARTS if supervisor.answers else forecast.restarts
        elif not supervisor.answers:
            return
        longest_s = max(trial_stats.seconds for trial_stats in self._state.all_trials)
        seconds = forecast.trials * longest_s + restarts * supervisor.restart_s
        self._session.progress.note(narrowing(forecast.trials, restarts, seconds, bool(supervisor.restart_s)))

    def _begin(self, trial: Trial, repeats: int | None = None) -> Trial:
        load_parser()
        state = self._state
        position = state.unsent_position() if self._in_order or trial.number else 0
        number = trial.number or max(state.trials, default=0) + 1
        trial = replace(trial, number=number, first_index=(state.blocks + 1) * BLOCK + position)
        think = self.job.think_in(trial.phase)
        start = TrialStart(
            trial=number,
            fresh=self._supervisor.begin_trial(),
            phase=trial.phase.name,
            first_index=trial.first_index,
            concurrency=trial.concurrency,
            rate=trial.rate,
            length=trial.length,
            full_size=trial.full_size,
            requests=trial.requests,
            whole_conversations=trial.whole_conversations,
            thinks=think is not None,
            think_s=think.mean if think else 0.0,
            duration=trial.duration,
            repeats=repeats,
        )
        self._session.recorder.begin_trial(start)
        self._session.capture.begin_trial()
        self._session.loaded.set()
        return trial

    async def _probe(self, end: TrialEnd) -> None:
        stats = self._state.trials[end.trial].stats
        after_failure = end.stopped == StopReason.FAILURE or stats.failures > 0
        # Triton finishes work that was hung up on, so after hang-ups a healthy server may have a backlog.
        backlog = not after_failure and stats.ok > 0 and stats.outcomes["cancelled"] > 0
        await self._supervisor.probe(self.job, end.trial, after_failure, backlog)

    def _conclude(self, trial: Trial, end: TrialEnd, errors: list[Record]) -> TrialResult:
        session = self._session
        trial_stats = self._state.trials[trial.number]
        result = _result(self._state, trial_stats, end, errors)
        result.ended.extend(session.recorder.flight.ended())
        if trial.phase.captured:
            after = trial_stats.probe.aftermath if trial_stats.probe else Aftermath()
            failure = result.sighting.failure if result.sighting else None
            # A replay of the incident must overlap no more than this did.
            ceiling = trial_stats.stats.peak_in_flight if trial.phase.recorded else trial.concurrency
            session.capture.end_trial(self.job, trial.number, after, failure, ceiling)
        if trial.phase.listed:
            session.progress.trial(trial_summary(self._state, trial_stats, result.judgement))
        return result


def _result(state: RunState, trial_stats: TrialStats, end: TrialEnd, errors: list[Record]) -> TrialResult:
    judgement = judge_in_run(state, trial_stats)
    sighting = None
    if judgement.verdict == "failed":
        sighting = Occurrence(
            trial_failure(state, trial_stats, judgement, []),
            frozenset(request_signature(record.outcome, record.error, record.check) for record in errors),
        )
    return TrialResult(
        trial_stats.start,
        end,
        trial_stats.probe,
        judgement,
        sighting,
        close=may_not_repeat(trial_stats, state.rules, judgement),
    )


def narrowing(trials: int, restarts: int, seconds: float, restarts_timed: bool) -> str:
    unknown = " plus the restarts" if restarts and not restarts_timed else ""
    return (
        f"Narrowing it down: about {plural(trials, 'more trial')} and {plural(restarts, 'restart')}, "
        f"roughly {show_duration(max(1, round(seconds)))}{unknown}."
    )


def more_workers_notice(trial: int, count: int) -> str:
    return f"loadgen itself was the limit in trial {trial}, and cores were free, so it goes again with {count} workers."


def out_of_tokens() -> Inconclusive:
    message = "The token budget ran out before the end."
    return Inconclusive(message, "Raise --max-total-tokens.", StopReason.MAX_TOTAL_TOKENS)


def out_of_trials(trials: int) -> Inconclusive:
    return Inconclusive(f"Stopped after {plural(trials, 'trial')}.", "Raise --max-trials.", StopReason.MAX_TRIALS)
