"""What a ramp says about its cell, and what the cells say about the sweep."""

import math
from contextlib import suppress
from statistics import fmean, geometric_mean
from typing import NamedTuple

from loadgen.errors import StopReason
from loadgen.model.summary import Capacity, Summary, Verdict
from loadgen.model.sweep import (
    MEASURED,
    TO_DO,
    Cell,
    Dimension,
    Grid,
    Law,
    Pick,
    Quantity,
    Status,
    configuring,
    grouped,
    loading,
    size_of,
)
from loadgen.model.trial import INPUT_TOKENS, Axis
from loadgen.units import parse_count, parse_tokens

# What a ramp says about its cell, and what the cells say about the sweep.


_ENDED_OUTSIDE = (StopReason.INTERRUPTED, StopReason.KILLED)
_CUT_SHORT = (
    *_ENDED_OUTSIDE,
    StopReason.RUNNING,
    StopReason.MAX_DURATION,
    StopReason.MAX_RESTARTS,
    StopReason.MAX_TOTAL_TOKENS,
    StopReason.DISK_FULL,
)
_NEVER_FOUND = (StopReason.UNREACHABLE, StopReason.NEVER_READY)
_NO_SERVER = (*_NEVER_FOUND, StopReason.RESTART_FAILED, StopReason.SERVER_NOT_RECOVERED)
_NOT_THE_LEVEL = ("history", "pool")
_MEASURES = ("slo", "backlog")  # failures of a whole trial, which noise can turn


def status_of(ramp: Summary, command_varies: bool) -> Status:
    """A server that is not there is a result only where another configuration might be."""
    if ramp.stop_reason in _CUT_SHORT:
        return "unfinished"
    if ramp.failure and ramp.failure.reason == "startup":
        return "not_started"
    if ramp.stop_reason in _NO_SERVER and not ramp.trials and not ramp.failure:
        return "not_started" if command_varies else "unfinished"
    if ramp.stop_reason in _NEVER_FOUND:  # by a resume
        return "unfinished"
    if not ramp.highest_passing_level or ramp.stop_reason == StopReason.NO_USABLE_ANSWER:
        return "fails" if ramp.verdict == "failed" else "unclear"
    if _is_erratic(ramp):
        return "erratic"
    return "limit" if ramp.first_failing_level else "at_least"


def _is_erratic(ramp: Summary) -> bool:
    """An SLO that is missed only now and then is a noisy limit, and still a limit."""
    failure = ramp.failure
    if not failure:
        return False
    unexplained = ramp.stop_reason == StopReason.BOUNDARY_UNSTABLE and not failure.depends_on
    if unexplained or failure.depends_on == "chance":
        return failure.reason not in _MEASURES
    return failure.depends_on in _NOT_THE_LEVEL


def holds_for_any_workload(ramp: Summary, status: Status) -> bool:
    """It ended before any of its workload was sent, so the configuration's other cells would end alike."""
    failure = ramp.failure
    if failure and failure.reason == "control":
        return failure.depends_on != "chance"
    return status == "not_started"


def left_broken(ramp: Summary) -> bool:
    if ramp.trials:
        return ramp.trials[-1].server_after != "recovered"
    return ramp.failure is not None and ramp.failure.server_after != "recovered"


def cell_verdict(cell: Cell) -> Verdict:
    """As a part of the sweep, whose aim is to find limits. An unfinished ramp may yet pass a lower level."""
    if cell.status in TO_DO:
        return "inconclusive"
    if cell.highest_passing_level and cell.status != "unclear":
        return "passed"
    return "failed" if cell.verdict == "failed" else "inconclusive"


def sweep_verdict(cells: list[Cell], stop_reason: str) -> Verdict:
    verdicts = set(map(cell_verdict, cells))
    if "failed" in verdicts:
        return "failed"
    if stop_reason in _ENDED_OUTSIDE:
        return "interrupted"
    return "passed" if verdicts == {"passed"} else "inconclusive"


# Whether one limit explains a configuration's brackets at every size.


_FEWEST_SIZES = 3  # two brackets agree too easily
_LEAST_SPREAD = 2.0  # of the largest size over the smallest. Nearer ones have the same limit under any law.
_WIDEST_BRACKET = 1.25  # a wider one agrees with too much, unless no whole level lies inside it
_WIDEST_LAW = 1.5  # beyond this factor between its ends, no figure is "about" right
_SILENT = ("too_long", "refused", "unclear", "not_run")  # these say nothing for a law, or against one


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
    """As it was asked for where that is one number, and otherwise as it was measured."""
    value = cell.settings[size.name]
    if size.option != "body":
        with suppress(ValueError):
            return parse_count(value) if size.option == "concurrency" else parse_tokens(value)
    return _measured(cell.capacity, size) if cell.capacity else None


def _measured(capacity: Capacity, size: Dimension) -> float:
    return capacity.output_tokens if size.option == "output_tokens" else capacity.input_tokens


def _law(line: list[Cell], size: Dimension, others: Grid, axis: Axis) -> Law | None:
    telling = [cell for cell in line if cell.status not in _SILENT]
    limits = [cell for cell in telling if _is_sharp(cell, axis)]
    if any(cell.status == "erratic" for cell in telling) or len({cell.family for cell in limits}) > 1:
        return None
    if not _are_spread([_sent(cell, size) for cell in limits]):
        return None
    agreeing = {}
    for quantity in _candidates(size, axis):
        brackets = [_bracket(cell, quantity, size, axis) for cell in telling]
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


def _is_sharp(cell: Cell, axis: Axis) -> bool:
    passes = cell.highest_passing_level
    fails = cell.first_failing_level
    if cell.status != "limit" or not (passes and fails and cell.capacity):
        return False
    return fails <= _WIDEST_BRACKET * passes or (axis.whole and fails == passes + 1)


def _sent(cell: Cell, size: Dimension) -> float:
    """A window may have clipped the size that was asked for."""
    if not cell.capacity or size.option == "concurrency":
        return size_in(cell, size) or 0
    return _measured(cell.capacity, size)


def _are_spread(sizes: list[float]) -> bool:
    return len(set(sizes)) >= _FEWEST_SIZES and max(sizes) >= _LEAST_SPREAD * min(sizes)


def _candidates(size: Dimension, axis: Axis) -> tuple[Quantity, ...]:
    """The simplest first."""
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
    """How much of the quantity that level holds. A cell that never passed has only the size that was asked for."""
    if quantity == "level":
        return level
    requests = _sent(cell, size) if axis.length else level
    prompt = cell.capacity.input_tokens if cell.capacity else 0
    answer = cell.capacity.output_tokens if cell.capacity else 0
    if axis is INPUT_TOKENS:
        prompt = level
    elif axis.length:
        answer = level
    elif not cell.capacity:
        prompt = _sent(cell, size)
    return round(requests * (prompt if quantity == "prompt_tokens" else prompt + answer), 1)


def _roundest(bracket: _Bracket) -> float:
    """The number in it that claims the fewest digits, and of those the one nearest to what passed."""
    magnitude = math.floor(math.log10(bracket.passes))
    for exponent in range(magnitude, -1, -1):
        step: int = 10**exponent
        if (number := math.ceil(bracket.passes / step) * step) <= bracket.fails:
            return number
    return bracket.passes


# Configurations against each other, only ever at the same workload.


_UNLIKE_LENGTHS = 1.25  # mean lengths that differ by this factor move a limit more than noise does


def contests(cells: list[Cell], grid: Grid) -> list[list[Cell]]:
    """The groups that are ranked, each with its best first. With one configuration, the workloads are the rivals."""
    groups = grouped(cells, loading(grid)) if has_rivals(grid) else [cells]
    return [sorted(group, key=_merit, reverse=True) for group in groups]


def has_rivals(grid: Grid) -> bool:
    return any(len(dimension.values) > 1 for dimension in configuring(grid))


def set_ranks(cells: list[Cell], grid: Grid) -> None:
    """Cells that cannot be told apart share a rank."""
    for contest in contests(cells, grid):
        measured = [cell for cell in contest if cell.status in MEASURED]
        rank = 1
        for cell in measured:
            rank = max(rank, 1 + sum(_beats(rival, cell) for rival in measured))
            cell.rank = rank


def pick(cells: list[Cell], grid: Grid) -> Pick | None:
    """The configuration that serves the most workloads, and comes nearest to the best at each."""
    if not has_rivals(grid) or any(cell.status in TO_DO for cell in cells):
        return None
    ranked = contests(cells, grid)
    leaders = {cell.id: contest[0] for contest in ranked for cell in contest}
    best, *others = sorted(grouped(cells, configuring(grid)), key=lambda own: _score(own, leaders), reverse=True)
    if not any(cell.rank for cell in best):
        return None
    ranks = [cell.rank for cell in best]
    tied = [own for own in others if [cell.rank for cell in own] == ranks]
    return Pick(
        settings=best[0].part(configuring(grid)),
        tied=[own[0].part(configuring(grid)) for own in tied],
        beaten_by=[leaders[cell.id].id for cell in best if cell.rank != 1 and leaders[cell.id].rank],
        unsure=[cell.id for own in others for cell in own if _is_open(cell)],
    )


def unlike_lengths(cells: list[Cell], grid: Grid) -> list[Cell]:
    """Two rivals that were not sent the same: a window clips a length, or a profile is a share of the window."""
    for contest in contests(cells, grid) if has_rivals(grid) else []:
        measured = [cell for cell in contest if cell.capacity]
        for length in (_prompt, _answer):
            ordered = sorted(measured, key=length)
            if ordered and length(ordered[-1]) > _UNLIKE_LENGTHS * length(ordered[0]):
                return [ordered[0], ordered[-1]]
    return []


class _Score(NamedTuple):
    served: int
    nearness: float  # to the best level, where 1 is the best everywhere
    throughput: float  # as a share of the leader's. It only breaks a tie.


def _score(own: list[Cell], leaders: dict[int, Cell]) -> _Score:
    served = [(cell, leaders[cell.id]) for cell in own if cell.rank]
    if not served:
        return _Score(0, 0.0, 0.0)
    return _Score(
        len(served),
        geometric_mean(1.0 if cell.rank == 1 else _level(cell) / _level(leader) for cell, leader in served),
        fmean(_throughput(cell) / (_throughput(leader) or 1) for cell, leader in served),
    )


def _beats(one: Cell, other: Cell) -> bool:
    """It passed a level at which the other failed, and luck decided neither."""
    if _band(one)[0] <= _band(other)[1]:
        return False
    return _level(one) >= (other.first_failing_level or 0)


def _is_open(cell: Cell) -> bool:
    return cell.status == "unclear" or (cell.status == "at_least" and cell.verdict != "passed")


def _merit(cell: Cell) -> tuple[bool, float, bool, float]:
    return cell.status in MEASURED, _level(cell), cell.status == "at_least", _throughput(cell)


def _band(cell: Cell) -> tuple[float, float]:
    if cell.capacity and cell.capacity.band:
        return cell.capacity.band
    return _level(cell), _level(cell)


def _level(cell: Cell) -> float:
    return cell.highest_passing_level or 0


def _throughput(cell: Cell) -> float:
    return (cell.capacity.output_tokens_per_s or 0) if cell.capacity else 0


def _prompt(cell: Cell) -> float:
    return cell.capacity.input_tokens if cell.capacity else 0


def _answer(cell: Cell) -> float:
    return cell.capacity.output_tokens if cell.capacity else 0
