"""What keeps runs from being like for like."""

from collections.abc import Sequence

from loadgen.errors import UsageError
from loadgen.model.axis import CONCURRENCY, RATE, Axis
from loadgen.store.fold import Fold
from loadgen.verdict.entrant import Entrant

# The options that change what a figure means.
_SHAPING = (
    "concurrency",
    "stream",
    "output_tokens",
    "param",
    "rate",
    "arrivals",
    "think_time",
    "rounds",
    "level_duration",
    "speed",
    "time_unit",
)


def check_axes(names: Sequence[str], runs: Sequence[Entrant]) -> None:
    """64 users and 64 prompt tokens are no shared level."""
    if all(run.axis == CONCURRENCY for run in runs):
        return
    axes = [_axis_of(run) for run in runs]
    for name, axis in zip(names, axes, strict=True):
        if axis != axes[0]:
            raise UsageError(
                f"{names[0]} has levels of {axes[0].label} and {name} has levels of {axis.label}, "
                "so they cannot be compared.",
                "Compare ramps that have the same --axis.",
            )


def _axis_of(run: Entrant) -> Axis:
    at_a_rate = not run.is_ramp and any(trial.rate for trial in run.summary.trials)
    return RATE if at_a_rate else run.axis


def notices(before: Fold, after: Fold) -> list[str]:
    found = []
    old = _traits(before)
    new = _traits(after)
    differing = ", ".join(name for name in old if old[name] != new[name])
    if differing and before.trials and after.trials:  # a run that ended in preflight has stored few of them
        found.append(f"The workloads differ ({differing}), so the figures may not be comparable.")
    if _slos(before) != _slos(after):
        found.append(f"The SLOs differ ({_slos(before)}, against {_slos(after)}), so the runs are not ranked.")
    return found


def _slos(fold: Fold) -> str:
    return " and ".join(sorted({slo.text for slo in fold.rules.slos})) or "none"


def _traits(fold: Fold) -> dict[str, object]:
    run = fold.run
    requests = None
    if run.workload:
        requests = run.workload.digest or (run.workload.profile or {}).get("requests")
    return {
        "command": run.command,
        "requests": requests,
        "columns": run.settings.get("column") or None,  # older runs have none stored
        "context window": run.calibration and run.calibration.window,
        "API": run.dialect and run.dialect.api,
        "model": run.dialect and run.dialect.model,
        **{name: run.settings.get(name) for name in _SHAPING},
    }
