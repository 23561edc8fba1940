"""A pool that is partly dead: a steady share of requests finds no server behind the gateway, and the rest are served.

Chance gives a steady share too. So it must also have set in at one moment, or strike in rotation.
"""

import math
from statistics import fmean, pvariance

from loadgen.model.pattern import DeadPool
from loadgen.store.fold import Fold
from loadgen.store.samples import Episode
from loadgen.store.stats import Stats
from loadgen.store.timeline import Bucket
from loadgen.verdict.patterns.room import refused_with_room

_LEAST_SHARE = 0.05  # one server of twenty
_MOST_SHARE = 0.92
_FEWEST = 10  # errors, both seen in it and missing outside it
_BLOCK = 12  # requests in a row: whole rounds of a pool of 2, 3, 4 or 6
_FEWEST_BLOCKS = 3
_FEWEST_BLOCKS_TO_ROTATE = 6
# The variance of the errors in a block, over what chance gives.
_ROTATING = 0.15
_BUNCHED = 2.5  # outages, or a server that fills up
_CLEAN = 0.1  # of the share: errors outside it
_SAME_LOAD = 0.75


def find_dead_pool(fold: Fold, episode: Episode) -> DeadPool | None:
    buckets = fold.timeline.buckets
    first, last = _worst_stretch(buckets)
    before, during, after = (_merged(part) for part in (buckets[:first], buckets[first:last], buckets[last:]))
    errors = during.judged - during.ok
    if errors < _FEWEST or not _LEAST_SHARE <= errors / during.judged <= _MOST_SHARE:
        return None
    share = errors / during.judged
    end_s = min(fold.timeline.start_of(last), fold.now_s)
    onset_s = max(fold.timeline.start_of(first), episode.first.start_s)
    counts = _errors_by_block(episode, onset_s, end_s)
    if len(counts) < _FEWEST_BLOCKS or (dispersion := _dispersion(counts)) > _BUNCHED:
        return None
    same_load = len(fold.trials) == 1 and before.peak_in_flight >= _SAME_LOAD * during.peak_in_flight
    rotates = len(counts) >= _FEWEST_BLOCKS_TO_ROTATE and dispersion <= _ROTATING and refused_with_room(episode)
    if not (rotates or (same_load and _clean(before, share))):
        return None
    return DeadPool(
        onset_s=round(onset_s, 3),
        length_s=round(end_s - onset_s, 3),
        share=round(share, 3),
        recovered=_clean(after, share),
    )


def _worst_stretch(buckets: list[Bucket]) -> tuple[int, int]:
    """The run of buckets with the most errors beyond the least share, as a slice."""
    best = (0.0, 0, 0)
    excess = 0.0
    first = 0
    for place, bucket in enumerate(buckets):
        if excess <= 0:
            excess = 0.0
            first = place
        excess += bucket.judged - bucket.ok - _LEAST_SHARE * bucket.judged
        if excess > best[0]:
            best = (excess, first, place + 1)
    return best[1:]


def _merged(buckets: list[Bucket]) -> Stats:
    stats = Stats()
    for bucket in buckets:
        stats.merge(bucket)
    return stats


def _clean(stats: Stats, share: float) -> bool:
    expected = share * stats.judged
    return expected >= _FEWEST and stats.judged - stats.ok <= _CLEAN * expected


def _errors_by_block(episode: Episode, start_s: float, end_s: float) -> list[int]:
    refused = [failed for at, failed in sorted(episode.arrivals) if start_s <= at <= end_s]
    while refused and not refused[-1]:  # the last bucket may reach past the end of it
        refused.pop()
    return [sum(refused[place : place + _BLOCK]) for place in range(0, len(refused) - _BLOCK + 1, _BLOCK)]


def _dispersion(counts: list[int]) -> float:
    share = fmean(counts) / _BLOCK
    by_chance = _BLOCK * share * (1 - share)
    return pvariance(counts) / by_chance if _LEAST_SHARE <= share <= _MOST_SHARE else math.inf
