"""Whether a ramp got slower over all of its levels.

One short level shows only a gross change. But each was sent at another moment, so together they show a small one,
and their scatter is the noise.
"""

import math
from statistics import fmean, median
from typing import NamedTuple

from loadgen.model.comparison import MayBeSlower, SlowerOverall
from loadgen.store.stats import Stats, figure
from loadgen.verdict.entrant import Shared
from loadgen.verdict.lag import lowest_timing
from loadgen.verdict.noise import FALSE_ALARMS, chance_of_mean
from loadgen.verdict.speed import ENOUGH_ROUNDS, floor_ms, measures_of, rounds_of

_FEWEST_LEVELS = 4  # fewer have too little scatter to go by
# A mean grows with the mean lengths at most in proportion, so another seed's mix can be allowed for.
_STATISTICS = {"ttft_ms": "mean", "tpot_ms": "p50", "latency_ms": "mean"}
_THROUGHPUT = "output_tokens_per_s"
_TOO_LARGE_FOR_NOISE = 1.0  # twice as slow never passes for noise, however much data there is


class _Change(NamedTuple):
    """At one level, in milliseconds."""

    expected: float
    found: float
    lowest: float  # had the client never been held up


def overall_slowdowns(levels: list[Shared], tolerance: float, later_runs: int) -> list[SlowerOverall]:
    risk = FALSE_ALARMS / len(_STATISTICS) / later_runs
    steady = [shared for shared in levels if shared.old.is_steady and shared.new.is_steady]
    found = [_slowdown(steady, measure, tolerance, risk) for measure in _STATISTICS]
    return [slower for slower in found if slower]


def unsettled_slowdown(levels: list[Shared], tolerance: float) -> MayBeSlower | None:
    """Return the largest change that is too large to pass, for runs in which no test could prove one."""
    steady = [shared for shared in levels if shared.old.is_steady and shared.new.is_steady]
    rounds = sum(map(rounds_of, steady))
    has_little_data = len(steady) < _FEWEST_LEVELS and rounds < ENOUGH_ROUNDS
    found = []
    for measure in (*_STATISTICS, _THROUGHPUT):
        if measure == _THROUGHPUT:
            changes = [change for shared in steady if (change := _throughput_change(shared))]
        else:
            changes = [_change(shared, measure) for shared in steady if measure in measures_of(shared)]
        if changes := [change for change in changes if change.expected > 0]:
            growth = median(change.found / change.expected for change in changes) - 1
            rise_ms = median(change.found - change.expected for change in changes)
            allowed = tolerance if has_little_data and measure != _THROUGHPUT else max(tolerance, _TOO_LARGE_FOR_NOISE)
            if growth > allowed and rise_ms > floor_ms(measure if measure in _STATISTICS else "latency_ms", 1):
                found.append(MayBeSlower(measure, growth, has_little_data))
    return max(found, key=lambda slower: slower.growth, default=None)


def _throughput_change(shared: Shared) -> _Change | None:
    """Return the change in throughput as a time: how long each run takes to give the tokens of one earlier round."""
    was = shared.old.merged.output_tokens_per_s
    now = shared.new.merged.output_tokens_per_s
    if not (was and now):
        return None
    round_ms = 1000 * shared.old.merged.seconds / shared.old.rounds
    return _Change(round_ms, round_ms * was / now, round_ms)


def finishes_sooner(shared: Shared, tolerance: float) -> bool:
    """The later run gets through the same load sooner. Unlike tokens a second, this does not count the drain."""
    if not (shared.both_passed and "latency_ms" in measures_of(shared)):
        return False
    old = shared.old.stats
    new = shared.new.stats
    now = new.latency.mean() * _heavier("latency_ms", new, old)
    return old.latency.mean() > max(now * (1 + tolerance), now + floor_ms("latency_ms", rounds_of(shared)))


def _slowdown(levels: list[Shared], measure: str, tolerance: float, risk: float) -> SlowerOverall | None:
    levels = [shared for shared in levels if measure in measures_of(shared)]
    changes = [_change(shared, measure) for shared in levels]
    changes = [change for change in changes if change.expected > 0 and change.found > 0]
    if len(changes) < _FEWEST_LEVELS:
        return None
    logarithms = [math.log(change.found / change.expected) for change in changes]
    # The mean alone could be one level's doing.
    growth = math.exp(min(fmean(logarithms), median(logarithms))) - 1
    rise_ms = median(change.found - change.expected for change in changes)
    floor = floor_ms(measure, sum(map(rounds_of, levels)))
    if growth <= tolerance or rise_ms <= floor or chance_of_mean(logarithms) > risk:
        return None
    blurred = median(change.lowest / change.expected for change in changes) <= 1 + tolerance
    return SlowerOverall(measure, growth, len(changes), blurred)


def _change(shared: Shared, measure: str) -> _Change:
    old = shared.old.stats
    new = shared.new.stats
    statistic = _STATISTICS[measure]
    return _Change(
        expected=(figure(old.digests[measure], statistic) or 0.0) * _heavier(measure, old, new),
        found=figure(new.digests[measure], statistic) or 0.0,
        lowest=lowest_timing(new, measure, statistic, shared.new.delay),
    )


def _heavier(measure: str, old: Stats, new: Stats) -> float:
    """How much longer the requests alone could make it. Every level has the same mix, so this is not in the scatter."""
    if measure == "tpot_ms":
        return 1.0
    totals = [(old.asked_input_tokens, new.asked_input_tokens)]
    if measure == "latency_ms":
        totals.append((old.output_tokens, new.output_tokens))
    return max([1.0, *((now / new.ok) / (was / old.ok) for was, now in totals if was)])
