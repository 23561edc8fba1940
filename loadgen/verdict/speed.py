"""Whether one level got slower, beyond tolerance and noise."""

import math

from loadgen.model.comparison import Slower
from loadgen.verdict.buffering import STREAM_MEASURES, is_bunched
from loadgen.verdict.entrant import Shared
from loadgen.verdict.lag import highest_rate, lowest_timing
from loadgen.verdict.noise import is_higher

# Smaller changes are scheduling noise. A median over more rounds than a short level has is steadier, up to a point.
_FLOORS_MS = {"ttft_ms": 10.0, "tpot_ms": 0.5, "latency_ms": 20.0}
_SHORT_ROUNDS = 3
_LOWEST_FLOOR = 0.25
_MEDIAN = 0.5
_QUANTILES = {"median": _MEDIAN, "p99": 0.99}
_TAIL_FLOOR = 7  # times as high: a tail is made of the machine's worst moments
FIGURES = len(_FLOORS_MS) * len(_QUANTILES) + 1  # that are looked at for each level, with its throughput
# A few rounds share one moment's luck, which their spread does not show. So the change must exceed this share
# divided by their number, up to a limit.
_LUCK_OF_ONE_ROUND = 4.0
_MOST_LUCK = 2.0
ENOUGH_ROUNDS = 30  # a level that failed was cut short, so it needs this many


def slowdowns(shared: Shared, tolerance: float, errors: float) -> list[Slower]:
    """`errors`: how many standard errors are beyond noise."""
    rounds = rounds_of(shared)
    if not (shared.both_passed or rounds >= ENOUGH_ROUNDS):
        return []
    luck = min(_MOST_LUCK, _LUCK_OF_ONE_ROUND / rounds)
    found = [_timing(shared, measure, max(tolerance, luck), errors) for measure in measures_of(shared)]
    found.append(_throughput(shared, max(tolerance, luck / (1 + luck)), errors))
    return [slower for slower in found if slower]


def rounds_of(shared: Shared) -> float:
    return min(shared.old.rounds, shared.new.rounds)


def measures_of(shared: Shared) -> list[str]:
    """Those that both sides have, and that are the server's own."""
    sides = shared.old.stats, shared.new.stats
    bunched = any(map(is_bunched, sides))
    measures = [measure for measure in _FLOORS_MS if not (bunched and measure in STREAM_MEASURES)]
    return [measure for measure in measures if not any(stats.digests[measure].is_empty() for stats in sides)]


def floor_ms(measure: str, rounds: float) -> float:
    """For a median or a mean."""
    share = math.sqrt(_SHORT_ROUNDS / rounds)
    return _FLOORS_MS[measure] * min(1.0, max(_LOWEST_FLOOR, share))


def _timing(shared: Shared, measure: str, tolerance: float, errors: float) -> Slower | None:
    level, old, new = shared
    for statistic, quantile in _QUANTILES.items():
        was = old.stats.digests[measure].quantile(quantile)
        now = new.stats.digests[measure].quantile(quantile)
        floor = floor_ms(measure, rounds_of(shared)) if quantile == _MEDIAN else _TAIL_FLOOR * _FLOORS_MS[measure]
        allowed = max(was * (1 + tolerance), was + floor)
        if now > allowed and is_higher(old, new, measure, quantile, errors):
            lowest = lowest_timing(new.stats, measure, f"p{100 * quantile:g}", new.delay)
            return Slower(level, measure, statistic, was, now, blurred=lowest <= allowed)
    return None


def _throughput(shared: Shared, tolerance: float, errors: float) -> Slower | None:
    """Fewer tokens with answers as quick as ever are the client's doing, so latency must have risen too."""
    level, old, new = shared
    was = old.merged.output_tokens_per_s
    now = new.merged.output_tokens_per_s
    if not (was and now and now < was * (1 - tolerance) and "latency_ms" in measures_of(shared)):
        return None
    rise_ms = new.stats.latency.mean() - old.stats.latency.mean()
    if rise_ms > _FLOORS_MS["latency_ms"] and is_higher(old, new, "latency_ms", _MEDIAN, errors):
        blurred = highest_rate(now, new.stats, new.merged.seconds, new.delay) >= was * (1 - tolerance)
        return Slower(level, "output_tokens_per_s", None, was, now, blurred)
    return None
