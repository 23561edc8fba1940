"""The bench on a real server: each trial is sent, probed and judged here, once."""

import math
from time import monotonic

import anyio
from msgspec.structs import replace

from loadgen.errors import StopReason
from loadgen.model.events import TrialEnd, TrialStart
from loadgen.model.failure import Aftermath, Sighting, signature
from loadgen.model.job import Job
from loadgen.model.record import Record
from loadgen.model.request import BLOCK, Request, Source
from loadgen.model.result import TrialResult
from loadgen.model.summary import DECIDED
from loadgen.model.trial import PAUSED, Trial
from loadgen.report.failures import trial_failure
from loadgen.report.summary import trial_summary
from loadgen.report.words import activity, notices, stops
from loadgen.runner.reinforcing import IdleCores, more_workers
from loadgen.runner.remand import Remand
from loadgen.runner.sending import Sending
from loadgen.runner.session import Session
from loadgen.runner.stopping import StopRule, usual_rule
from loadgen.search.boundary import Forecast
from loadgen.server.metrics import load_parser
from loadgen.store.fold import Fold
from loadgen.store.tally import Tally
from loadgen.verdict.judge import failure_is_certain
from loadgen.verdict.margins import may_not_repeat
from loadgen.verdict.ramp import axis_of, judge_in_run
from loadgen.workload.stretched import stretched, without_limits
from loadgen.workload.synthetic import Synthetic

_FRESH_RESTARTS = 2  # even a server that stays up is restarted for the retest and the confirmation


class ServerBench:
    def __init__(self, session: Session, job: Job, in_order: bool = False, most_trials: int | None = None) -> None:
        """`in_order`: the requests are a file's rows, so each trial goes on where the last one stopped."""
        self.job = job
        self._session = session
        self._supervisor = session.supervisor
        self._fold = session.recorder.fold
        self._in_order = in_order
        self._most_trials = most_trials
        spent = self._fold.totals()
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
            now = len(session.crew.links) or 1
            count = more_workers(session.settings, self._fold.trials[repeats], result.judgement, now, idle.mean())
            if not count:
                return result
            session.recorder.warn(notices.more_workers(repeats, count))
            await session.crew.hire(count, ray=None)

    async def _run(self, trial: Trial, source: Source, stop_rule: StopRule | None, repeats: int | None) -> TrialResult:
        if self._most_trials and len(self._fold.trials) >= self._most_trials:
            raise stops.out_of_trials(self._most_trials)
        if not await self._supervisor.recover(self.job, trial.fresh):
            raise self._supervisor.not_recovered()
        if trial.length:
            source = self._at_length(source, trial.length)
        trial = self._begin(trial, repeats)
        rule = stop_rule or usual_rule(trial, self._fold.rules)
        remand = Remand(self._session, self.job, trial)
        errors: list[Record] = []
        try:
            while rest := await self._stretch(trial, source, rule, remand, errors):
                trial = self._begin(rest)
            await self._probe(self._end_of(trial))
        finally:  # a trial that was interrupted still has its incident and its row
            result = self._conclude(trial, self._end_of(trial), errors)
        if result.end.stopped == StopReason.MAX_TOTAL_TOKENS:
            raise stops.out_of_tokens()
        return result

    def _at_length(self, source: Source, tokens: int) -> Source:
        assert isinstance(source, Synthetic)
        self.job = self.job.calibrated(without_limits(source.calibration))
        return stretched(source, axis_of(self._fold), tokens)

    async def _stretch(
        self, trial: Trial, source: Source, rule: StopRule, remand: Remand, errors: list[Record]
    ) -> Trial | None:
        """Gives what is left of the trial, if it was paused for an inquest."""
        began = monotonic()
        sending = Sending(self._session, self.job, trial, source, rule, self._tokens_left, remand)
        rest = None
        try:
            paused = (await sending.run()).stopped == PAUSED
            self._tokens_left = sending.tokens_left
            await anyio.lowlevel.checkpoint()
            if remand.has_suspects and await self._is_worth_examining(trial):
                await remand.examine(self._spend, paused)
            if paused:
                rest = trial.less(sending.ended, monotonic() - began)
        finally:
            if remand.has_suspects:
                sending.release(is_over=not rest)
            errors += sending.errors
        return rest if self._end_of(trial).stopped == PAUSED else None

    async def _is_worth_examining(self, trial: Trial) -> bool:
        """Not where the trial has its result already, or the server is in no state to tell."""
        one_is_enough = trial.stop_at_failure or trial.phase.recorded
        if one_is_enough and failure_is_certain(self._fold.trials[trial.number], self._fold.rules):
            return False
        return not (await self._supervisor.probe(self.job, after_failure=False)).failed

    def _spend(self, request: Request) -> None:
        self._tokens_left -= request.tokens
        if self._tokens_left < 0:
            raise stops.out_of_tokens()

    def _end_of(self, trial: Trial) -> TrialEnd:
        return self._fold.trials[trial.number].end or TrialEnd(trial=trial.number, stopped=StopReason.INTERRUPTED)

    def earlier_results(self) -> list[TrialResult]:
        """Of the trials that a resumed run had finished."""
        results = []
        for tally in self._fold.standing:
            end = tally.end or TrialEnd(trial=tally.start.trial, sent=tally.stats.requests)  # killed, having failed
            results.append(_result(self._fold, tally, end, []))
        return [each for each in results if each.judgement.verdict in DECIDED or each.judgement.is_narrow_miss]

    def announce(self, forecast: Forecast) -> None:
        """Say what is still to come, if it can come."""
        supervisor = self._supervisor
        restarts = 0
        if supervisor.may_restart:
            restarts = _FRESH_RESTARTS if supervisor.answers else forecast.restarts
        elif not supervisor.answers:
            return
        longest_s = max(tally.seconds for tally in self._fold.tallies)
        seconds = forecast.trials * longest_s + restarts * supervisor.restart_s
        self._session.progress.note(activity.narrowing(forecast.trials, restarts, seconds, bool(supervisor.restart_s)))

    def _begin(self, trial: Trial, repeats: int | None = None) -> Trial:
        load_parser()
        fold = self._fold
        position = fold.unsent_position() if self._in_order or trial.number else 0
        number = trial.number or max(fold.trials, default=0) + 1
        trial = replace(trial, number=number, first_index=(fold.blocks + 1) * BLOCK + position)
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
        stats = self._fold.trials[end.trial].stats
        after_failure = end.stopped == StopReason.FAILURE or stats.failures > 0
        # Triton finishes work that was hung up on, so after hang-ups a healthy server may have a backlog.
        backlog = not after_failure and stats.ok > 0 and stats.outcomes["cancelled"] > 0
        await self._supervisor.probe(self.job, end.trial, after_failure, backlog)

    def _conclude(self, trial: Trial, end: TrialEnd, errors: list[Record]) -> TrialResult:
        session = self._session
        tally = self._fold.trials[trial.number]
        result = _result(self._fold, tally, end, errors)
        result.ended.extend(session.recorder.flight.ended())
        if trial.phase.captured:
            after = tally.probe.aftermath if tally.probe else Aftermath()
            failure = result.sighting.failure if result.sighting else None
            # A replay of the incident must overlap no more than this did.
            ceiling = tally.stats.peak_in_flight if trial.phase.recorded else trial.concurrency
            session.capture.end_trial(self.job, trial.number, after, failure, ceiling)
        if trial.phase.listed:
            session.progress.trial(trial_summary(self._fold, tally, result.judgement))
        return result


def _result(fold: Fold, tally: Tally, end: TrialEnd, errors: list[Record]) -> TrialResult:
    judgement = judge_in_run(fold, tally)
    sighting = None
    if judgement.verdict == "failed":
        sighting = Sighting(
            trial_failure(fold, tally, judgement, []),
            frozenset(signature(record.error) for record in errors if record.error),
            frozenset(record.outcome for record in errors),
        )
    return TrialResult(
        tally.start, end, tally.probe, judgement, sighting, close=may_not_repeat(tally, fold.rules, judgement)
    )
