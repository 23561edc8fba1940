"""Configurations against each other, only ever at the same workload."""

from statistics import fmean, geometric_mean
from typing import NamedTuple

from loadgen.model.sweep import MEASURED, TO_DO, Cell, Grid, Pick, configuring, grouped, loading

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
