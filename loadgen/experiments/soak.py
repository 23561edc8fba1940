"""`loadgen soak`: hold a load, pause through outages, and go on."""

import math

import anyio

from loadgen.errors import Inconclusive
from loadgen.experiments.plan import Plan, Workload
from loadgen.experiments.rig import Rig
from loadgen.experiments.run import load_of
from loadgen.model import BLAMELESS, BROKEN, SILENT, Record
from loadgen.results.fold import Tally
from loadgen.results.judge import failure_is_certain, judge
from loadgen.results.summary import summarize
from loadgen.units import show_duration

DEFAULT_DURATION_S = 3600.0


class _Suspicion:
    """Stops the load when the server may be out. The probe that follows decides whether it is."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._limit = max(3, min(rig.settings.concurrency or 16, 16))
        self.streak: list[Record] = []  # since the last ok request, up to the limit
        self.last_ok_s = rig.recorder.now()
        self.raised = self.refused = False

    def __call__(self, tally: Tally, record: Record) -> bool:
        rules = self._rig.fold.rules
        if record.outcome == "ok" and not self.raised:
            self.streak, self.last_ok_s = [], record.end_s
        elif record.outcome not in BLAMELESS and not record.excuse:
            if len(self.streak) < self._limit:
                self.streak.append(record)
            self.refused |= record.outcome == "unreachable"
            hung = record.outcome in SILENT and self.last_ok_s < record.onset_s + (record.silent_s or 0) / 2
            # A full queue turns many away at once while it serves the rest. That is no outage, unless it lasts.
            shedding = record.outcome == "throttled" and (
                self._rig.recorder.flight.open or record.end_s - self.last_ok_s < 1
            )
            self.raised |= hung or record.outcome == "unreachable" or (len(self.streak) >= self._limit and not shedding)
        return self.raised or (self._rig.settings.on_failure == "stop" and failure_is_certain(tally, rules))


async def soak(rig: Rig, plan: Plan, workload: Workload) -> str:
    settings, fold = rig.settings, rig.fold
    end_s = (fold.windows.start if fold.windows else rig.recorder.now()) + (settings.duration or math.inf)
    if fold.outages and "end_s" not in fold.outages[-1]:
        rig.log("outage_end")  # it was killed during an outage, and the server answers now
    async with anyio.create_task_group() as group:
        if settings.on_failure == "stop":
            group.start_soon(_halt_on_failure, rig)
        reason = await _hold(rig, plan, workload, end_s)
        group.cancel_scope.cancel()
    return reason


async def _hold(rig: Rig, plan: Plan, workload: Workload, end_s: float) -> str:
    settings, fold = rig.settings, rig.fold
    while True:
        trial = load_of(settings, "soak")
        trial.number, done = 1, fold.trials[1].stats.requests if fold.trials else 0
        # A soak killed at its very end still needs a closing stretch and probe to pass.
        trial.duration = settings.duration and max(0.05, end_s - rig.recorder.now())
        trial.requests = settings.requests and max(1, settings.requests - done)
        suspicion = _Suspicion(rig)
        tally = await rig.trial(trial, workload, suspicion, plan.next_position(fold, continuing=True))
        assert tally.end and tally.probe
        if tally.end["stopped"] == "doubt" or tally.probe.get("excuse"):
            doubt = judge(tally, fold.rules)
            if doubt.verdict == "inconclusive":
                raise Inconclusive(doubt.message, doubt.hint, doubt.reason)
            return "client_error"
        over = tally.end["stopped"] is None
        # A supervisor can have the server back before the probe: refused after broken connections is an outage.
        crashed = suspicion.refused and any(record.outcome == "disconnected" for record in suspicion.streak)
        if rig.state != "recovered" or crashed:
            _begin_outage(rig, tally, suspicion)
            if settings.on_failure == "stop":
                return "failure"
            if not over and not await _sit_out(rig, end_s):
                return "completed"
        elif settings.on_failure == "stop" and failure_is_certain(tally, fold.rules):
            return "failure"
        if over or rig.recorder.now() >= end_s or tally.stats.requests >= (settings.requests or math.inf):
            return "completed"


def _begin_outage(rig: Rig, tally: Tally, suspicion: _Suspicion) -> None:
    probe, first = tally.probe or {}, min(suspicion.streak, key=lambda record: record.onset_s, default=None)
    start = max(suspicion.last_ok_s, first.onset_s) if first else tally.last_s
    cause = "down" if rig.state == "recovered" and first and first.outcome in BROKEN else rig.state
    kept = {key: probe.get(key) for key in ("state", "outcome", "message", "health", "server_exit")}
    rig.log(
        "outage_start",
        start_s=round(start, 3),
        cause=cause,
        outcome=first.outcome if first else probe.get("outcome"),
        message=first.error if first else probe.get("message"),
        metrics=rig.evidence.metrics_before(start),
        probe=kept | {"log_tail": (probe.get("log_tail") or [])[-20:]},
    )
    rig.progress.note(f"Outage at {show_duration(start)}: the server is {cause}.")


async def _sit_out(rig: Rig, end_s: float) -> bool:
    """Wait until the server is back or the soak's time is up. Nobody is there to try again by hand."""
    patient = end_s < math.inf and rig.settings.recovery_timeout is None
    with anyio.move_on_after(max(0.0, end_s - rig.recorder.now())):
        while True:
            try:
                if await rig.recover():
                    break
                if not (patient or (rig.may_restart and end_s < math.inf)):
                    raise rig.not_recovered()
            except Inconclusive as error:
                if error.reason != "restart_failed" or end_s == math.inf:
                    raise
                rig.warn(error.message)
            await anyio.sleep(min(30.0, (rig.settings.duration or 0) / 50))
    if rig.state == "recovered":
        rig.log("outage_end")
        rig.progress.note(f"The server is back at {show_duration(rig.recorder.now())}.")
    return rig.state == "recovered"


async def _halt_on_failure(rig: Rig) -> None:
    """Errors stop the load by themselves. This is for what only a window shows: an SLO, a rate, or decay."""
    while True:
        await anyio.sleep(max(0.25, rig.fold.windows.width / 2 if rig.fold.windows else 0))
        tally = rig.fold.trials.get(1)
        if (
            tally
            and not tally.end
            and not failure_is_certain(tally, rig.fold.rules)
            and summarize(rig.fold, True)["failure"]
        ):
            rig.halt("failure")
