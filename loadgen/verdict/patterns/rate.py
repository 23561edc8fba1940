"""A rate limit: a request is refused when many were let in just before it, however few are still in flight.

That holds for a token bucket and for a fixed or a sliding window, so none of them is modelled.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import pairwise
from statistics import quantiles

from loadgen.model.pattern import RateLimit
from loadgen.store.samples import Episode
from loadgen.verdict.patterns.room import refused_with_room

_FEWEST_REFUSALS = 5
_FEWEST_SPELLS = 3  # of refusals, with requests served in between: fewer could be an outage
_WINDOWS_S = [0.002 * 1.12**step for step in range(92)]  # up to a minute
# How often a refused request must have had more admitted before it than a served one had. Chance gives a half.
_LEAST_ORDERED = 0.75
_LEAST_SIGMAS = 3.5  # high, since every window gets a try
_TOGETHER_S = 0.003  # requests sent this close may arrive in either order
_OUTLIERS = 50  # one wait in this many is put down to a late send
_OVERLAP = 1.05  # jitter blurs the line between waits that were too short and long enough


def find_rate_limit(episode: Episode, refused_alone: bool) -> RateLimit | None:
    """`refused_alone`: some other trial has shown already that it refuses with nothing in flight."""
    admitted = sorted(span.start_s for span in episode.served)
    refused = sorted(span.start_s for span in episode.refused.items)
    if len(refused) < _FEWEST_REFUSALS:
        return None
    spells = _spells(admitted, refused)
    if len(spells) < _FEWEST_SPELLS or not (refused_alone or refused_with_room(episode)):
        return None
    contested = [at for at in admitted if refused[0] < at < refused[-1]]
    if not any(_predicts(window_s, admitted, contested, refused) for window_s in _WINDOWS_S):
        return None
    rate = _from_spacing(admitted, refused) or _from_count(spells)
    return RateLimit(requests_per_s=float(f"{rate:.2g}"))


def _spells(admitted: list[float], refused: list[float]) -> list[tuple[int, float]]:
    """For each run of refusals: how many requests had been admitted, and when it began."""
    began: dict[int, float] = {}
    for at in refused:
        began.setdefault(bisect_right(admitted, at + _TOGETHER_S), at)
    return list(began.items())


def _predicts(window_s: float, admitted: list[float], contested: list[float], refused: list[float]) -> bool:
    """A rank test (Mann-Whitney) of the number admitted in the window before each request."""

    def before(at: float) -> int:
        return bisect_right(admitted, at + _TOGETHER_S) - bisect_left(admitted, at - window_s)

    if not contested or window_s > (refused[-1] - refused[0]) / 2:
        return False
    of_served = sorted(before(at) - 1 for at in contested)  # less itself
    of_refused = [before(at) for at in refused]
    ranks = sum(bisect_left(of_served, count) + bisect_right(of_served, count) for count in of_refused) / 2
    pairs = len(contested) * len(refused)
    ordered = ranks / pairs
    return ordered >= _LEAST_ORDERED and ordered - 0.5 >= _LEAST_SIGMAS * _noise(of_served, of_refused)


def _noise(one: list[int], other: list[int]) -> float:
    """The standard deviation of that test's result under chance, allowing for ties."""
    total = len(one) + len(other)
    untied = 1 - sum((count / total) ** 3 for count in Counter(one + other).values())
    return math.sqrt(untied * (total + 1) / (12 * len(one) * len(other)))


def _from_spacing(admitted: list[float], refused: list[float]) -> float | None:
    """A limiter that allows no burst loses the time until the next request comes, so a count would be too low.

    Its interval lies between the longest wait that was refused and the shortest that was not.
    """
    waits = [at - admitted[place - 1] for at in refused if (place := bisect_right(admitted, at + _TOGETHER_S))]
    gaps = [later - earlier for earlier, later in pairwise(admitted)]
    if min(len(waits), len(gaps)) < 2:
        return None
    too_soon_s = quantiles(waits, n=_OUTLIERS, method="inclusive")[-1]
    enough_s = quantiles(gaps, n=_OUTLIERS, method="inclusive")[0]
    return 2 / (too_soon_s + enough_s) if enough_s > 0 and too_soon_s <= _OVERLAP * enough_s else None


def _from_count(spells: list[tuple[int, float]]) -> float:
    """At a refusal the allowance is used up, so what was admitted between two is what was added to it."""
    first_count, first_s = spells[1]  # the very first may have begun anywhere in a fixed window
    last_count, last_s = spells[-1]
    return (last_count - first_count) / (last_s - first_s)
