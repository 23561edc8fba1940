"""The `--start` of a cell's ramp."""

import math

from loadgen.model.axis import AXES
from loadgen.model.sweep import Cell, Grid, loading, size_of
from loadgen.search.neighbours import Found, Place, likely_level
from loadgen.settings.options import Settings
from loadgen.settings.spans import parse_range
from loadgen.verdict.sweep.laws import size_in

_RATE_DIGITS = 3


def start_for(cell: Cell, cells: list[Cell], grid: Grid, settings: Settings) -> float | None:
    """None where no neighbour has a limit, or the user chose the levels. The top of a range says too little."""
    found = [Found(_place(each, grid), each.highest_passing_level or 0) for each in cells if each.status == "limit"]
    level = likely_level(_place(cell, grid), found)
    if level is None or settings.levels:
        return None
    axis = AXES[settings.axis]
    if settings.range:
        span = parse_range(settings.range, axis)
        level = min(max(level, span.low), span.high)
    if axis.whole:
        return max(1, math.floor(round(level, _RATE_DIGITS)))
    return float(f"{level:.{_RATE_DIGITS}g}")


def _place(cell: Cell, grid: Grid) -> Place:
    size = size_of(grid)
    line = cell.part([dimension for dimension in grid if dimension is not size])
    return Place(tuple(line.values()), tuple(cell.part(loading(grid)).values()), size_in(cell, size) if size else None)
