"""Whether a difference between two samples is more than luck."""

import math
from itertools import pairwise
from statistics import NormalDist, fmean, stdev

from fastdigest import TDigest

from loadgen.verdict.entrant import Sample

STANDARD_ERRORS = 3.0  # the least, however few figures are looked at
FALSE_ALARMS = 0.01  # of comparisons, for each kind of test. It is shared out among all the figures looked at.
FEWEST_SAMPLES = 6  # for a median. A higher quantile needs as many beyond it.
_UNLUCKY_BATCHES = 3  # so few slow batches may be one hiccup, however many requests they hold


def standard_errors_for(chances: int) -> float:
    """Each level, measure and run is another chance for a false alarm (Bonferroni)."""
    return max(STANDARD_ERRORS, NormalDist().inv_cdf(1 - FALSE_ALARMS / max(1, chances)))


def is_higher(old: Sample, new: Sample, measure: str, quantile: float, errors: float) -> bool:
    return _intervals_apart(old, new, measure, quantile, errors) and _spells_apart(old, new, measure, quantile, errors)


def _intervals_apart(old: Sample, new: Sample, measure: str, quantile: float, errors: float) -> bool:
    """The two quantiles' confidence intervals, which assume no shape of distribution."""
    before = old.stats.digests[measure]
    after = new.stats.digests[measure]
    if min(before.n_values, after.n_values) < FEWEST_SAMPLES / (2 * (1 - quantile)):
        return False
    highest_old = quantile + _margin(before, old.batch, quantile, errors)
    lowest_new = min(quantile - _margin(after, new.batch, quantile, errors), 1 - _UNLUCKY_BATCHES / new.rounds)
    return after.quantile(max(0.0, lowest_new)) > before.quantile(min(1.0, highest_old))


def _margin(digest: TDigest, batch: float, quantile: float, errors: float) -> float:
    return errors / math.sqrt(2) * math.sqrt(quantile * (1 - quantile) * batch / digest.n_values)


def _spells_apart(old: Sample, new: Sample, measure: str, quantile: float, errors: float) -> bool:
    """A queue or a noisy neighbour makes luck last for many batches. That shows as a spread over time."""
    before = _logarithms(old, measure, quantile)
    after = _logarithms(new, measure, quantile)
    if not (before and after):
        return True
    return fmean(after) - fmean(before) > errors * math.sqrt(_variance_of_mean(before) + _variance_of_mean(after))


def _logarithms(sample: Sample, measure: str, quantile: float) -> list[float]:
    """Empty unless every spell has the figure."""
    digests = [spell.digests[measure] for spell in sample.spells]
    if any(digest.is_empty() or digest.quantile(quantile) <= 0 for digest in digests):
        return []
    return [math.log(digest.quantile(quantile)) for digest in digests]


def _variance_of_mean(values: list[float]) -> float:
    """Measured between neighbours, so that a server that slows down in mid-run does not hide in its own spread."""
    return fmean((later - earlier) ** 2 for earlier, later in pairwise(values)) / 2 / len(values)


def chance_of_mean(values: list[float]) -> float:
    """How often two or more values that scatter round zero would have a mean this high (Student's t)."""
    error = stdev(values) / math.sqrt(len(values))
    freedom = len(values) - 1
    angle = math.atan2(fmean(values), error * math.sqrt(freedom))
    # The distribution is a finite series in that angle's cosine.
    odd = freedom % 2
    term = math.cos(angle) if odd else 1.0
    series = 0.0
    for power in range(odd, freedom - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    central = math.sin(angle) * series
    if odd:
        central = (angle + central) * 2 / math.pi
    return (1 - central) / 2
