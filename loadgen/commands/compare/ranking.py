"""Put runs in order. Those that cannot be told apart share a place."""

from collections.abc import Sequence

from loadgen.commands.compare.regressions import falls_short, finishes_sooner, slowdowns
from loadgen.commands.compare.runs import STANDARD_ERRORS, RunFigures, shared_levels
from loadgen.model.summary import Verdict

_BEST_FIRST: tuple[Verdict, ...] = ("passed", "inconclusive", "interrupted", "failed")
_LEVELS_TO_AGREE = 2  # one short level may be one moment's luck


def ranks_of(runs: Sequence[RunFigures], tolerance: float) -> dict[int, int]:
    """The rank for each place in `runs`, with the best first. Empty where they have no common measure."""
    ramps = all(run.is_ramp for run in runs)
    if not _have_common_measure(runs, ramps):
        return {}
    order = sorted(range(len(runs)), key=lambda place: _by_capacity(runs[place]) if ramps else _by_speed(runs[place]))
    ranks = {}
    leader = runs[order[0]]
    rank = 1
    for position, place in enumerate(order, 1):
        if _beats(leader, runs[place], tolerance):
            leader = runs[place]
            rank = position
        ranks[place] = rank
    return ranks


def _have_common_measure(runs: Sequence[RunFigures], ramps: bool) -> bool:
    first = runs[0]
    if any(run.slos != first.slos for run in runs):
        return False
    loads = {tuple(run.samples) for run in runs if run.samples}
    return ramps or (len(loads) <= 1 and not any(run.is_ramp for run in runs))


def _by_capacity(run: RunFigures) -> tuple[float, float]:
    return -(run.passing or 0), _mean_latency(run, run.passing)


def _by_speed(run: RunFigures) -> tuple[float, float]:
    return _BEST_FIRST.index(run.summary.verdict), _mean_latency(run, max(run.samples, default=None))


def _mean_latency(run: RunFigures, level: float | None) -> float:
    """At one level, this orders throughput too."""
    sample = None if level is None else run.samples.get(level)
    if sample is None or sample.stats.latency.is_empty():
        return float("inf")
    return sample.stats.latency.mean()


def _beats(leader: RunFigures, other: RunFigures, tolerance: float) -> bool:
    if not leader.is_ramp:
        return leader.summary.verdict != other.summary.verdict or _is_quicker(leader, other, tolerance)
    if not other.failing and (other.passing or 0) < (leader.passing or 0) * (1 - tolerance):
        return True  # its range ended early, and only what was shown counts
    return falls_short(leader, other, tolerance) or _is_quicker(leader, other, tolerance)


def _is_quicker(leader: RunFigures, other: RunFigures, tolerance: float) -> bool:
    """At the highest levels that both passed."""
    top = [shared for shared in shared_levels(other, leader) if shared.both_passed][-_LEVELS_TO_AGREE:]
    if not (top and finishes_sooner(top[-1], tolerance)):
        return False
    if len(top) == _LEVELS_TO_AGREE and all(finishes_sooner(shared, tolerance) for shared in top):
        return True
    turned = top[-1]._replace(old=top[-1].new, new=top[-1].old)
    return any(not slower.blurred for slower in slowdowns(turned, tolerance, STANDARD_ERRORS))
