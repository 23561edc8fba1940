"""`loadgen run`: one load, to its end."""

from loadgen.errors import UsageError
from loadgen.experiments.plan import Plan, Workload
from loadgen.experiments.rig import Rig
from loadgen.model import BLAMELESS, SILENT, Record, Trial
from loadgen.results.fold import Rules, Tally
from loadgen.results.judge import failure_is_certain
from loadgen.settings import Settings

_HOPELESS = 100


def load_of(settings: Settings, phase: str) -> Trial:
    return Trial(
        phase=phase,
        concurrency=None if settings.rate or phase == "replay" else settings.concurrency or 1,
        rate=settings.rate,
        arrivals=settings.arrivals,
        max_in_flight=settings.max_in_flight,
        requests=settings.requests,
        duration=settings.duration,
        grace=settings.grace,
    )


def check_extent(plan: Plan) -> None:
    """With no end given, a file is sent once."""
    settings = plan.settings
    if settings.grace is not None and not settings.duration:
        raise UsageError("--grace counts from the end of --duration.", "Add --duration, or use --timeout.")
    plan.once = bool(plan.data) and not (settings.requests or settings.duration)
    if plan.once and plan.data and plan.data[1].whole and plan.data[1].rows < (settings.concurrency or 1):
        raise UsageError(
            f"{plan.data[1].rows} requests cannot reach a concurrency of {settings.concurrency}.",
            "Add -n or --duration to repeat the file.",
        )


class Hopeless:
    """A run goes on through errors, to count them. This stops it when the server has plainly gone."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._streak = self._gone = 0

    def __call__(self, tally: Tally, record: Record) -> bool:
        if record.outcome == "ok":
            self._streak = self._gone = 0
        elif record.outcome not in BLAMELESS and self._rules.counts(record):
            self._streak += 1
            self._gone += record.outcome in (*SILENT, "unreachable")
        return (self._gone >= 2 or self._streak >= _HOPELESS) and failure_is_certain(tally, self._rules)


async def run(rig: Rig, plan: Plan, workload: Workload, phase: str = "run") -> str:
    trial = load_of(rig.settings, phase)
    if not (trial.requests or trial.duration or plan.once):
        trial.requests = max(20, 3 * (trial.concurrency or 0), round(10 * (trial.rate or 0)))
    tally = await rig.trial(trial, workload, Hopeless(rig.fold.rules))
    return "server_failing" if tally.end and tally.end["stopped"] == "failure" else "completed"
