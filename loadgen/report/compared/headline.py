"""A comparison's message. Ramps lead with their capacity."""

from loadgen.model.axis import AXES, Axis
from loadgen.model.comparison import ComparedRun, Comparison
from loadgen.report.cells import number

_LEADERS_NAMED = 4


def headline(comparison: Comparison, ruling: str) -> str:
    return " ".join(filter(None, (_lead(comparison), ruling)))


def _lead(comparison: Comparison) -> str:
    if not comparison.ranking:
        return ""
    if not comparison.axis:
        return _quickest(comparison)
    axis = AXES[comparison.axis]
    capacity = "capacity within the SLOs" if comparison.runs[0].slos else "capacity"
    if not any(run.capacity for run in comparison.runs):
        return "No run has a passing level."
    if comparison.is_pair:
        before, after = (_level(run, axis) for run in comparison.runs)
        return (
            f"The {capacity} is {after}, as before."
            if before == after
            else f"The {capacity} went from {before} to {after}."
        )
    leaders = _leaders(comparison)
    best = leaders[0]
    if len(leaders) == 1:
        return f"{best.name} has the highest {capacity}: {_figures(best, axis)}."
    tie = f"{_listed(leaders)} share the highest {capacity}, as far as these runs can tell."
    return f"{tie} {best.name} has {_figures(best, axis)}."


def _quickest(comparison: Comparison) -> str:
    leaders = _leaders(comparison)
    if comparison.is_pair or len(leaders) == len(comparison.runs):
        return ""
    return f"{_listed(leaders)} {'ranks' if len(leaders) == 1 else 'rank'} first."


def _leaders(comparison: Comparison) -> list[ComparedRun]:
    return [run for run in comparison.in_order if run.rank == 1]


def _listed(runs: list[ComparedRun]) -> str:
    names = [run.name for run in runs]
    if len(names) > _LEADERS_NAMED:
        names[_LEADERS_NAMED - 1 :] = [f"{len(names) - _LEADERS_NAMED + 1} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _level(run: ComparedRun, axis: Axis) -> str:
    if not run.highest_passing_level:
        return "none"
    level = axis.say(run.highest_passing_level)
    return level if run.first_failing_level else f"{level} or more"


def _figures(run: ComparedRun, axis: Axis) -> str:
    level = _level(run, axis)
    if not run.capacity:
        return level
    tokens = f"{number(run.capacity.output_tokens_per_s)} tokens/s"
    if run.capacity.users is None:  # the level is the rate
        return f"{level}, at {tokens}"
    return f"{level}, at {number(run.capacity.requests_per_s)} requests/s and {tokens}"
