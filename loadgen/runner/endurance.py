"""Hold a load, pause through outages, and go on."""

import math

import anyio
from msgspec.structs import replace

from loadgen.errors import Inconclusive, StopReason
from loadgen.model.events import End, OutageEnd, OutageStart, Probe
from loadgen.model.failure import Aftermath
from loadgen.model.record import BROKEN
from loadgen.model.request import Source
from loadgen.model.result import TrialResult, Undecided
from loadgen.model.trial import ENDURANCE, Trial
from loadgen.protocols.gateways import says_no_upstream
from loadgen.report.failures import LOG_LINES
from loadgen.report.words import activity
from loadgen.runner.bench import ServerBench
from loadgen.runner.loading import asked_trial
from loadgen.runner.sending import DOUBT
from loadgen.runner.session import Session
from loadgen.runner.suspicion import Suspicion
from loadgen.verdict.judge import failure_is_certain
from loadgen.verdict.patterns.find import lacks_upstream
from loadgen.verdict.run import judge_run

_TRIAL = 1  # all stretches are one trial
_SHORTEST_STRETCH_S = 0.05  # a run that was killed at its very end still needs a closing stretch and probe to pass
_SHORTEST_LOOK_S = 0.25
_POOL_PROBES = 10  # with half of a pool dead and a random choice, all fail once in a thousand times
# Between two tries at getting the server back: this share of the run, up to a limit.
_RETRY_SHARE = 1 / 50
_LONGEST_RETRY_S = 30.0


async def endure(session: Session, bench: ServerBench, source: Source) -> StopReason:
    endurance = _Endurance(session, bench, source)
    if session.recorder.fold.ongoing_outage:  # it was killed during one, and the server answers now
        session.recorder.log(OutageEnd())
    async with anyio.create_task_group() as group:
        if session.settings.on_failure == "stop":
            group.start_soon(endurance.halt_on_failure)
        reason = await endurance.hold()
        group.cancel_scope.cancel()
    return reason


class _Endurance:
    def __init__(self, session: Session, bench: ServerBench, source: Source) -> None:
        self._session = session
        self._bench = bench
        self._source = source
        self._settings = session.settings
        self._recorder = session.recorder
        self._fold = session.recorder.fold
        self._supervisor = session.supervisor
        self._limping = False
        self._stops = session.settings.on_failure == "stop"
        start_s = self._fold.windows.start if self._fold.windows else self._recorder.now()
        self._end_s = start_s + (session.settings.duration or math.inf)

    async def hold(self) -> StopReason:
        while True:
            suspicion = Suspicion(self._recorder, self._settings.concurrency, self._stops, self._limping)
            result = await self._bench.run(self._stretch(), self._source, suspicion)
            if reason := await self._after_stretch(result, suspicion):
                return reason

    async def halt_on_failure(self) -> None:
        """Errors stop the load by themselves. This is for what only a window shows: an SLO, a rate, or decay."""
        fold = self._fold
        while True:
            await anyio.sleep(max(_SHORTEST_LOOK_S, fold.windows.width / 2 if fold.windows else 0))
            tally = fold.trials.get(_TRIAL)
            if tally and not tally.end and not failure_is_certain(tally, fold.rules) and judge_run(fold).failed:
                self._session.halt(End(stop_reason=StopReason.FAILURE))

    def _seconds_left(self) -> float:
        return self._end_s - self._recorder.now()

    def _requests_left(self) -> float:
        tally = self._fold.trials.get(_TRIAL)
        return (self._settings.requests or math.inf) - (tally.stats.requests if tally else 0)

    def _stretch(self) -> Trial:
        trial = replace(asked_trial(self._settings, ENDURANCE), number=_TRIAL)
        if trial.duration:
            trial.duration = max(_SHORTEST_STRETCH_S, self._seconds_left())
        if trial.requests:
            trial.requests = int(max(1, self._requests_left()))
        return trial

    async def _after_stretch(self, result: TrialResult, suspicion: Suspicion) -> StopReason | None:
        """None to go on."""
        if result.end.stopped == DOUBT or (result.probe and result.probe.excuse):
            if result.judgement.verdict == "inconclusive":
                raise Undecided(result.judgement)
            return StopReason.CLIENT_ERROR
        no_upstream = suspicion.first is not None and lacks_upstream(suspicion.first)
        await self._probe_the_pool(result.probe, no_upstream)
        out = suspicion.crashed or not self._supervisor.answers
        self._limping = no_upstream and not out
        if out:
            self._begin_outage(result, suspicion)
        if self._stops and (out or failure_is_certain(self._fold.trials[_TRIAL], self._fold.rules)):
            return StopReason.FAILURE
        return None if await self._goes_on(result, out) else StopReason.COMPLETED

    async def _probe_the_pool(self, probe: Probe | None, no_upstream: bool) -> None:
        """A gateway may have given the probe to a dead server. It is an outage only if no other answers."""
        job = self._bench.job
        for attempt in range(_POOL_PROBES):
            if not probe or probe.state not in ("erroring", "throttled") or probe.server_exit:
                return
            if not (no_upstream or says_no_upstream(None, probe.message or "")):
                return
            if attempt % 2 == 0:  # a probe and its health check are a whole round of a pool of two, so break step
                await self._supervisor.alone(job, lambda: self._supervisor.prober.control(job))
            probe = await self._supervisor.probe(job, _TRIAL)

    async def _goes_on(self, result: TrialResult, out: bool) -> bool:
        if result.end.stopped is None or (out and not await self._sit_out()):
            return False
        return self._seconds_left() > 0 and self._requests_left() > 0

    def _begin_outage(self, result: TrialResult, suspicion: Suspicion) -> None:
        after = result.probe.aftermath if result.probe else Aftermath()
        # While every user paused, nothing showed that the server was out.
        last_known_s = result.end.t if result.start.thinks else self._fold.trials[_TRIAL].last_s
        outage = OutageStart(
            start_s=last_known_s,
            cause=self._supervisor.state,
            outcome=after.outcome,
            message=after.message,
            probe=replace(after, log_tail=after.log_tail[-LOG_LINES:]),
        )
        if first := suspicion.first:
            outage.start_s = max(suspicion.last_ok_s, first.onset_s)
            outage.outcome = first.outcome
            outage.message = first.error
            if self._supervisor.answers and first.outcome in BROKEN:
                outage.cause = "down"
        outage.metrics = self._session.capture.metrics_before(outage.start_s)
        outage.start_s = round(outage.start_s, 3)
        self._recorder.log(outage)
        self._session.progress.note(activity.outage(outage.start_s, outage.cause))

    async def _sit_out(self) -> bool:
        """Wait until the server is back or the time is up. Nobody is there to try again by hand."""
        with anyio.move_on_after(max(0.0, self._seconds_left())):
            while not await self._try_recovery():
                await anyio.sleep(min(_LONGEST_RETRY_S, (self._settings.duration or 0) * _RETRY_SHARE))
        if self._supervisor.answers:
            self._recorder.log(OutageEnd())
            self._session.progress.note(activity.back(self._recorder.now()))
        return self._supervisor.answers

    async def _try_recovery(self) -> bool:
        """Raises where another try is not wanted. Without a duration, nothing else would end them."""
        timed = bool(self._settings.duration)
        try:
            if await self._supervisor.recover(self._bench.job):
                return True
        except Inconclusive as error:
            if not timed or error.reason != StopReason.RESTART_FAILED:
                raise
            self._recorder.warn(error.message)
            return False
        if timed and (self._settings.recovery_timeout is None or self._supervisor.may_restart):
            return False
        raise self._supervisor.not_recovered()
