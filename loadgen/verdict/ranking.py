"""Puts runs in order, for `compare` and for the cells of a sweep. Runs that cannot be told apart share a rank.

Ramps are ranked by their highest passing level, and other runs by their verdict. Latency decides between equals.
"""

import math
from collections.abc import Sequence

from loadgen.model.summary import Verdict
from loadgen.verdict.figures import RunFigures, SharedLevel, shared_levels
from loadgen.verdict.regressions import misses_narrowly
from loadgen.verdict.slowdowns import STANDARD_ERRORS, finishes_sooner, slowdowns_at

_BEST_FIRST: tuple[Verdict, ...] = ("passed", "inconclusive", "interrupted", "failed")
_LEVELS_TO_AGREE = 2  # one short level may be quicker by chance
_ROUNDING = 1e-9


def ranks_of(runs: Sequence[RunFigures], tolerance: float) -> dict[int, int]:
    """Return the rank for each index of `runs`, with the best first. Equal runs keep their order.

    The result is empty if the runs have different SLOs or loads, so that they cannot be ranked.
    """
    if not runs or not _can_be_ranked(runs):
        return {}
    ranks = {}
    rank = 1
    tied: list[RunFigures] = []  # the runs that have this rank
    for position, index in enumerate(sorted(range(len(runs)), key=lambda index: _best_first(runs[index])), 1):
        if any(_beats(run, runs[index], tolerance) for run in tied):
            rank = position
            tied = []
        tied.append(runs[index])
        ranks[index] = rank
    return ranks


def _can_be_ranked(runs: Sequence[RunFigures]) -> bool:
    first = runs[0]
    if any(run.slos != first.slos or run.is_ramp != first.is_ramp for run in runs):
        return False
    return first.is_ramp or len({tuple(run.levels) for run in runs if run.levels}) <= 1


def _best_first(run: RunFigures) -> tuple[float, float]:
    if run.is_ramp:
        return -(run.passing or 0), _mean_latency(run, run.passing)
    return _BEST_FIRST.index(run.summary.verdict), _mean_latency(run, max(run.levels, default=None))


def _mean_latency(run: RunFigures, level: float | None) -> float:
    measured = None if level is None else run.levels.get(level)
    if measured is None or measured.stats.latency.is_empty():
        return math.inf
    return measured.stats.latency.mean()


def _beats(better: RunFigures, worse: RunFigures, tolerance: float) -> bool:
    """Return True if a run that comes earlier in the order is better beyond the tolerance and the noise."""
    if better.is_ramp:
        return _has_more_capacity(better, worse, tolerance) or _is_quicker(better, worse, tolerance)
    return better.summary.verdict != worse.summary.verdict or _is_quicker(better, worse, tolerance)


def _has_more_capacity(better: RunFigures, worse: RunFigures, tolerance: float) -> bool:
    high = better.passing or 0
    low = worse.passing or 0
    if low > high * (1 - tolerance) + _ROUNDING:
        return False
    if min([high, *better.noisy_band]) <= max([low, *worse.noisy_band]):  # chance could have made the difference
        return False
    if not worse.failing:  # its range ended early, and only a level that was shown to pass counts
        return True
    if better.fails_at_any_level and worse.fails_at_any_level:
        return False
    if worse.failing == high:
        return not misses_narrowly(better, worse, high, tolerance)
    return worse.failing < high


def _is_quicker(better: RunFigures, worse: RunFigures, tolerance: float) -> bool:
    """Return True if it is quicker at the two highest levels that both passed, or beyond noise at the highest."""
    highest = [shared for shared in shared_levels(worse, better) if shared.both_passed][-_LEVELS_TO_AGREE:]
    if not (highest and finishes_sooner(highest[-1], tolerance)):
        return False
    if len(highest) == _LEVELS_TO_AGREE and finishes_sooner(highest[0], tolerance):
        return True
    level, slower, quicker = highest[-1]
    slowdowns = slowdowns_at(SharedLevel(level, old=quicker, new=slower), tolerance, STANDARD_ERRORS)
    return any(not slowdown.blurred for slowdown in slowdowns)
