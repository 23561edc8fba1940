"""A summary's levels, whatever the command and its axis."""

from loadgen.model.axis import AXES, CONCURRENCY, Axis
from loadgen.model.summary import Summary


def axis_of(summary: Summary) -> Axis:
    return AXES.get(summary.axis or "", CONCURRENCY)


def highest_passing(summary: Summary) -> float | None:
    return summary.highest_passing_level or summary.highest_passing_concurrency
