"""Gives each cell of a sweep its status and its rank, and the sweep its verdict and its best configuration."""

from collections.abc import Mapping
from statistics import fmean, geometric_mean
from typing import NamedTuple

from loadgen.errors import StopReason
from loadgen.model.summary import Summary, Verdict
from loadgen.model.sweep import (
    MEASURED,
    TO_DO,
    Cell,
    Grid,
    Pick,
    Status,
    configuring,
    grouped,
    loading,
)
from loadgen.model.trial import AXES, CONCURRENCY
from loadgen.verdict.figures import RunFigures
from loadgen.verdict.ranking import ranks_of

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
_OTHER_CAUSES_THAN_LEVEL = ("history", "pool")
_GRADUAL = ("slo", "backlog")  # these failures come from a figure that crept over a limit, which noise can do

_UNLIKE_LENGTHS = 1.25  # mean lengths that differ by this factor move a limit more than noise does


def status_of(ramp: Summary, command_varies: bool) -> Status:
    """Return a cell's status, given its ramp.

    A server that does not start is a result only if `command_varies`, since another configuration might then start.
    """
    if ramp.stop_reason in _CUT_SHORT:
        return "unfinished"
    if ramp.failure and ramp.failure.reason == "startup":
        return "not_started"
    if ramp.stop_reason in _NO_SERVER and not ramp.trials and not ramp.failure:
        return "not_started" if command_varies else "unfinished"
    if ramp.stop_reason in _NEVER_FOUND:  # a resume found no server, so the cell is still to do
        return "unfinished"
    if not ramp.highest_passing_level or ramp.stop_reason == StopReason.NO_USABLE_ANSWER:
        return "fails" if ramp.verdict == "failed" else "unclear"
    if _is_erratic(ramp):
        return "erratic"
    return "limit" if ramp.first_failing_level else "at_least"


def _is_erratic(ramp: Summary) -> bool:
    """Return True if the failure does not depend on the level. An SLO that is missed now and then is still a limit."""
    failure = ramp.failure
    if not failure:
        return False
    unexplained = ramp.stop_reason == StopReason.BOUNDARY_UNSTABLE and not failure.depends_on
    if unexplained or failure.depends_on == "chance":
        return failure.reason not in _GRADUAL
    return failure.depends_on in _OTHER_CAUSES_THAN_LEVEL


def holds_for_any_workload(ramp: Summary, status: Status) -> bool:
    """Return True if the ramp ended before its workload was sent, so that any other workload would end the same way."""
    failure = ramp.failure
    if failure and failure.reason == "control":
        return failure.depends_on != "chance"
    return status == "not_started"


def left_broken(ramp: Summary) -> bool:
    if ramp.trials:
        return ramp.trials[-1].server_after != "recovered"
    return ramp.failure is not None and ramp.failure.server_after != "recovered"


def cell_verdict(cell: Cell) -> Verdict:
    """Return a cell's verdict within the sweep, where finding a limit is a pass.

    An unfinished ramp is inconclusive, since it may still pass a lower level.
    """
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


def contests(cells: list[Cell], grid: Grid) -> list[list[Cell]]:
    """Return the groups of cells that are ranked against each other, each with its best first.

    Configurations are ranked at the same workload. With only one configuration, the workloads are ranked.
    """
    groups = grouped(cells, loading(grid)) if has_rivals(grid) else [cells]
    return [sorted(group, key=_merit, reverse=True) for group in groups]


def has_rivals(grid: Grid) -> bool:
    """Return True if the grid has more than one configuration."""
    return any(len(dimension.values) > 1 for dimension in configuring(grid))


def set_ranks(cells: list[Cell], ramps: Mapping[int, Summary], grid: Grid) -> None:
    """Rank the cells whose level can be relied on. `ramps` holds the summary of each cell's ramp, by the cell's id."""
    for contest in contests(cells, grid):
        measured = [cell for cell in contest if cell.status in MEASURED]
        summaries = [ramps[cell.id] for cell in measured]
        runs = [RunFigures(ramp, is_ramp=True, axis=AXES[ramp.axis or CONCURRENCY.name]) for ramp in summaries]
        for index, rank in ranks_of(runs, tolerance=0).items():
            measured[index].rank = rank


def pick(cells: list[Cell], grid: Grid) -> Pick | None:
    """Return the configuration that serves the most workloads, and comes nearest to the best level across them."""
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
        unsure=[cell.id for own in others for cell in own if _may_be_better(cell)],
    )


def unlike_lengths(cells: list[Cell], grid: Grid) -> list[Cell]:
    """Return two cells that are ranked together but were sent different lengths, as when their windows differ."""
    for contest in contests(cells, grid) if has_rivals(grid) else []:
        measured = [cell for cell in contest if cell.capacity]
        for length in (_prompt, _answer):
            ordered = sorted(measured, key=length)
            if ordered and length(ordered[-1]) > _UNLIKE_LENGTHS * length(ordered[0]):
                return [ordered[0], ordered[-1]]
    return []


class _Score(NamedTuple):
    """Orders the configurations. A later field counts only if the earlier ones are equal."""

    served: int  # the workloads at which it has a rank
    nearness: float  # the geometric mean of its level as a share of the best level, at each workload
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


def _may_be_better(cell: Cell) -> bool:
    return cell.status == "unclear" or (cell.status == "at_least" and cell.verdict != "passed")


def _merit(cell: Cell) -> tuple[bool, float, bool, float]:
    return cell.status in MEASURED, _level(cell), cell.status == "at_least", _throughput(cell)


def _level(cell: Cell) -> float:
    return cell.highest_passing_level or 0


def _throughput(cell: Cell) -> float:
    return (cell.capacity.output_tokens_per_s or 0) if cell.capacity else 0


def _prompt(cell: Cell) -> float:
    return cell.capacity.input_tokens if cell.capacity else 0


def _answer(cell: Cell) -> float:
    return cell.capacity.output_tokens if cell.capacity else 0
