"""Whether one level got slower, beyond tolerance and noise."""

import math

from fastdigest import TDigest

from loadgen.model.comparison import Slower
from loadgen.verdict.buffering import STREAM_MEASURES, is_bunched
from loadgen.verdict.lag import highest_rate, lowest_timing
from loadgen.verdict.levels import Merged

STANDARD_ERRORS = 3.0
FLOORS_MS = {"ttft_ms": 10.0, "tpot_ms": 0.5, "latency_ms": 20.0}  # smaller changes are scheduling noise
_FLOOR_AT_MEDIAN = 0.7  # with the tail's factor of 1.41 there, the floor holds as it is
_QUANTILES = {"median": 0.5, "p99": 0.99}
# A few rounds share one moment's luck, which their spread does not show. So the change must exceed this share
# divided by their number, up to a limit.
_LUCK_OF_ONE_ROUND = 4.0
_MOST_LUCK = 2.0
_FEWEST_SAMPLES = 6  # for a median. A higher quantile needs as many beyond it.
_ROUNDS_THAT_SPEAK = 30  # a level that failed was cut short, so it needs this many ok requests a user


def slowdowns(load: float, old: Merged, new: Merged, tolerance: float) -> list[Slower]:
    both_passed = old.verdict == new.verdict == "passed"
    enough = min(old.stats.ok, new.stats.ok) >= _ROUNDS_THAT_SPEAK * max(load, 1)
    if not (both_passed or enough):
        return []
    rounds = max(1, min(old.stats.ok, new.stats.ok)) / max(load, 1)
    luck = min(_MOST_LUCK, _LUCK_OF_ONE_ROUND / rounds)
    bunched = is_bunched(old.stats) or is_bunched(new.stats)
    measures = [measure for measure in FLOORS_MS if not (bunched and measure in STREAM_MEASURES)]
    found = [_timing(load, measure, old, new, max(tolerance, luck)) for measure in measures]
    found.append(_throughput(load, old, new, max(tolerance, luck / (1 + luck))))
    return [slower for slower in found if slower]


def _timing(load: float, measure: str, old: Merged, new: Merged, tolerance: float) -> Slower | None:
    before = old.stats.digests[measure]
    after = new.stats.digests[measure]
    if before.is_empty() or after.is_empty():
        return None
    for statistic, quantile in _QUANTILES.items():
        was = before.quantile(quantile)
        now = after.quantile(quantile)
        floor = FLOORS_MS[measure] * _FLOOR_AT_MEDIAN / math.sqrt(1 - quantile)  # tails are noisier
        allowed = max(was * (1 + tolerance), was + floor)
        if now > allowed and _beyond_noise(before, after, load, quantile):
            lowest = lowest_timing(new.stats, measure, f"p{100 * quantile:g}", new.delay)
            return Slower(load, measure, statistic, was, now, blurred=lowest <= allowed)
    return None


def _throughput(load: float, old: Merged, new: Merged, tolerance: float) -> Slower | None:
    """Fewer tokens with answers as quick as ever are the client's doing, so latency must have risen too."""
    was = old.output_tokens_per_s
    now = new.output_tokens_per_s
    if not (was and now and now < was * (1 - tolerance)):
        return None
    before = old.stats.latency
    after = new.stats.latency
    if after.mean() - before.mean() > FLOORS_MS["latency_ms"] and _beyond_noise(before, after, load, 0.5):
        blurred = highest_rate(now, new.stats, new.seconds, new.delay) >= was * (1 - tolerance)
        return Slower(load, "output_tokens_per_s", None, was, now, blurred)
    return None


def _beyond_noise(old: TDigest, new: TDigest, load: float, quantile: float) -> bool:
    """Whether the two quantiles' confidence intervals are apart. That assumes no shape of distribution."""
    if min(old.n_values, new.n_values) < _FEWEST_SAMPLES / (2 * (1 - quantile)):
        return False
    highest_old = old.quantile(min(1.0, quantile + _margin(old, load, quantile)))
    lowest_new = new.quantile(max(0.0, quantile - _margin(new, load, quantile)))
    return lowest_new > highest_old


def _margin(digest: TDigest, load: float, quantile: float) -> float:
    samples = digest.n_values / math.sqrt(max(load, 1))  # requests of one burst share their luck
    return STANDARD_ERRORS / math.sqrt(2) * math.sqrt(quantile * (1 - quantile) / samples)
