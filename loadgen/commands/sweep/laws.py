"""Finds one limit that explains a sweep's results at every size, such as "56,000 prompt tokens in flight".

Each cell gives a bracket: the most that passed, and the least that failed. A law is named only if one figure lies
inside all the brackets, and if they do not fit a limit on requests and a limit on tokens equally well.
"""

import math
from contextlib import suppress
from typing import NamedTuple

from loadgen.model.summary import Capacity
from loadgen.model.sweep import (
    Cell,
    Dimension,
    Grid,
    Law,
    Quantity,
    grouped,
    size_of,
)
from loadgen.model.trial import INPUT_TOKENS, Axis
from loadgen.units import parse_count, parse_tokens

_FEWEST_SIZES = 3  # two brackets agree too easily
_LEAST_SPREAD = 2.0  # of the largest size over the smallest. Nearer ones have the same limit under any law.
_WIDEST_BRACKET = 1.25  # a wider one agrees with too much, unless no whole level lies inside it
_WIDEST_LAW = 1.5  # beyond this factor between its ends, no figure is "about" right
_IRRELEVANT = ("too_long", "refused", "unclear", "not_run")  # these say nothing for a law, or against one


class _Bracket(NamedTuple):
    passes: float
    fails: float


def find_laws(cells: list[Cell], grid: Grid, axis: Axis) -> list[Law]:
    size = size_of(grid)
    if not size:
        return []
    others = [dimension for dimension in grid if dimension is not size]
    found = (_law(line, size, others, axis) for line in grouped(cells, others))
    return [law for law in found if law]


def size_in(cell: Cell, size: Dimension) -> float | None:
    """Return the cell's size: as it was asked for if that is one number, and otherwise as it was measured."""
    value = cell.settings[size.name]
    if size.option != "body":
        with suppress(ValueError):
            return parse_count(value) if size.option == "concurrency" else parse_tokens(value)
    return _measured(cell.capacity, size) if cell.capacity else None


def _measured(capacity: Capacity, size: Dimension) -> float:
    return capacity.output_tokens if size.option == "output_tokens" else capacity.input_tokens


def _law(line: list[Cell], size: Dimension, others: Grid, axis: Axis) -> Law | None:
    """`line` holds the cells that differ only in their size."""
    relevant = [cell for cell in line if cell.status not in _IRRELEVANT]
    limits = [cell for cell in relevant if _has_narrow_bracket(cell, axis)]
    if any(cell.status == "erratic" for cell in relevant) or len({cell.family for cell in limits}) > 1:
        return None
    if not _are_spread([_size_sent(cell, size) for cell in limits]):
        return None
    agreeing = {}
    for quantity in _candidates(size, axis):
        brackets = [_bracket(cell, quantity, size, axis) for cell in relevant]
        shared = _Bracket(max(each.passes for each in brackets), min(each.fails for each in brackets))
        if shared.passes < shared.fails:
            agreeing[quantity] = shared
    if not agreeing or ("level" in agreeing and len(agreeing) > 1):  # then the brackets are too coarse to tell
        return None
    quantity, shared = next(iter(agreeing.items()))
    if quantity != "level" and shared.fails > _WIDEST_LAW * shared.passes:
        return None
    return Law(
        settings=line[0].part(others),
        quantity=quantity,
        about=shared.passes if quantity == "level" else _roundest(shared),
        passes=shared.passes,
        fails=shared.fails,
        cells=[cell.id for cell in limits],
    )


def _has_narrow_bracket(cell: Cell, axis: Axis) -> bool:
    passes = cell.highest_passing_level
    fails = cell.first_failing_level
    if cell.status != "limit" or not (passes and fails and cell.capacity):
        return False
    return fails <= _WIDEST_BRACKET * passes or (axis.whole and fails == passes + 1)


def _size_sent(cell: Cell, size: Dimension) -> float:
    """Return the size as it was measured, since the context window may have clipped the one that was asked for."""
    if not cell.capacity or size.option == "concurrency":
        return size_in(cell, size) or 0
    return _measured(cell.capacity, size)


def _are_spread(sizes: list[float]) -> bool:
    return len(set(sizes)) >= _FEWEST_SIZES and max(sizes) >= _LEAST_SPREAD * min(sizes)


def _candidates(size: Dimension, axis: Axis) -> tuple[Quantity, ...]:
    """Return the quantities that a law could limit, the simplest first."""
    if axis.length and size.option != "concurrency":
        return ()
    if size.option == "output_tokens" or (axis.length and axis is not INPUT_TOKENS):
        return ("level", "tokens")
    return ("level", "prompt_tokens", "tokens")


def _bracket(cell: Cell, quantity: Quantity, size: Dimension, axis: Axis) -> _Bracket:
    passes = cell.highest_passing_level
    fails = cell.first_failing_level
    return _Bracket(
        _amount(passes, cell, quantity, size, axis) if passes else 0,
        (fails and _amount(fails, cell, quantity, size, axis)) or math.inf,
    )


def _amount(level: float, cell: Cell, quantity: Quantity, size: Dimension, axis: Axis) -> float:
    """Return how much of the quantity that level holds. A cell that never passed has only its requested size."""
    if quantity == "level":
        return level
    requests = _size_sent(cell, size) if axis.length else level
    prompt = cell.capacity.input_tokens if cell.capacity else 0
    answer = cell.capacity.output_tokens if cell.capacity else 0
    if axis is INPUT_TOKENS:
        prompt = level
    elif axis.length:
        answer = level
    elif not cell.capacity:
        prompt = _size_sent(cell, size)
    return round(requests * (prompt if quantity == "prompt_tokens" else prompt + answer), 1)


def _roundest(bracket: _Bracket) -> float:
    """Return the number in the bracket that has the fewest digits, and of those the nearest to what passed."""
    magnitude = math.floor(math.log10(bracket.passes))
    for exponent in range(magnitude, -1, -1):
        step: int = 10**exponent
        if (number := math.ceil(bracket.passes / step) * step) <= bracket.fails:
            return number
    return bracket.passes
