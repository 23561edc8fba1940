"""Tells which charts against time show a change, and which are flat."""

from collections.abc import Sequence
from statistics import median

from loadgen.report.charts.parts import Chart

# Each of these is a share of the curve's highest value.
_NO_CHANGE = 0.01
_SMALL_NOISE = 0.15


def trend(values: Sequence[float]) -> float:
    """Return how far a curve's last third is from its first, as a share of its highest value.

    The result is 0 if the curve's own noise is as large as that.
    """
    third = len(values) // 3
    if not third or not max(values):
        return 0.0
    change = abs(median(values[-third:]) - median(values[:third]))
    ordered = sorted(values)
    tenth = len(values) // 10
    usual_range = ordered[-1 - tenth] - ordered[tenth]
    if change < usual_range / 2 or change <= _NO_CHANGE * max(values):
        return 0.0
    return change / max(values)


def is_flat(values: Sequence[float]) -> bool:
    """Return True if a curve has no trend, no spike and no dip."""
    if not values:
        return True
    return max(values) - min(values) <= _SMALL_NOISE * max(values) and not trend(values)


def in_reading_order(charts: Sequence[tuple[Chart, float]]) -> list[Chart]:
    """Given each chart with its trend, return those that changed most first and the flat ones last.

    If all are flat, the first is no longer marked so, and a page still has a chart to show.
    """
    ordered = [chart for chart, _ in sorted(charts, key=lambda pair: (pair[0].flat, -pair[1]))]
    if ordered:
        ordered[0] = ordered[0]._replace(flat=False)
    return ordered
