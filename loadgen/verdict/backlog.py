"""Decides whether a server kept up with a rate. It did not if the requests in flight kept piling up.

Three things must hold for that. The number in flight rose by more than chance. It was still rising in the second half
of the trial. And the server answered fewer requests a second than the rate.
"""

import math
from typing import NamedTuple

from loadgen.errors import StopReason
from loadgen.model.judgement import BacklogGrew, Judgement
from loadgen.store.stats import figure
from loadgen.store.trial import TrialStats

_LEAST_SHARE = 0.02  # of the arrivals must pile up. A smaller share would take a very long trial to see.
_DEVIATIONS = 1.5  # standard deviations of the number in flight, which varies by about its square root
_PILING_SHARE = 0.1  # of the arrivals. So many are an overload, however unevenly they came.
# The rise in the second half, divided by the first. An overload rises steadily, while a filling batch levels off.
_STEADY = 0.4
_PLAINLY_STEADY = 0.8
_CLEAR_DEVIATIONS = 3  # standard deviations of a queue that wanders, as one does right at the limit
_HOPELESS_SHARE = 0.5  # of the arrivals. A batch that is filling up cannot explain so many.
_CLOSE_FACTOR = 1.5
_LATENCIES_TO_FILL = 4  # in a shorter trial, the server is still filling up in its second quarter


class Growth(NamedTuple):
    """Compares the mean number of requests in flight in the last three quarters of a trial.

    The first quarter is left out, because the server is still filling up then.
    """

    before: float
    middle: float
    after: float
    arrivals: float  # between the middle of the second quarter and the middle of the last
    seconds: float
    rate: float
    quickest_s: float  # the lowest latency

    @property
    def rise(self) -> float:
        return self.after - self.before

    @property
    def served_per_s(self) -> float:
        return (self.arrivals - self.rise) / self.seconds

    @property
    def allowed(self) -> float:
        """The largest rise that may be chance."""
        return max(_LEAST_SHARE * self.arrivals, 1 + _DEVIATIONS * math.sqrt(self.before))

    def is_steady(self, share: float) -> bool:
        return self.after - self.middle >= share * (self.middle - self.before)

    @property
    def keeps_growing(self) -> bool:
        """Random arrivals may have come faster than the rate. A server that served the rate has still kept up."""
        goes_on = self.is_steady(_STEADY) or self.rise > _PILING_SHARE * self.arrivals
        return self.rise > self.allowed and goes_on and self.served_per_s < self.rate

    @property
    def has_filled(self) -> bool:
        """Whether the trial was long enough for the server to fill up in its first quarter."""
        return 2 * self.seconds >= _LATENCIES_TO_FILL * self.quickest_s

    @property
    def is_hopeless(self) -> bool:
        return self.is_clear and self.rise >= _HOPELESS_SHARE * self.arrivals

    @property
    def is_clear(self) -> bool:
        beyond_chance = self.rise > _CLEAR_DEVIATIONS * math.sqrt(self.arrivals)
        return self.keeps_growing and self.has_filled and beyond_chance and self.is_steady(_PLAINLY_STEADY)

    @property
    def is_close(self) -> bool:
        """Whether the rise is near the line between a pass and a failure."""
        return self.allowed / _CLOSE_FACTOR < self.rise < self.allowed * _CLOSE_FACTOR


def growth_of(trial_stats: TrialStats) -> Growth | None:
    quarters = trial_stats.backlog.quarters() if trial_stats.backlog else []
    if not (quarters and trial_stats.start.rate):
        return None
    _, second, third, fourth = quarters
    arrivals = second.requests / 2 + third.requests + fourth.requests / 2
    seconds = fourth.at_s - second.at_s
    quickest_s = (figure(trial_stats.stats.latency, "p0") or 0) / 1000
    return Growth(
        second.in_flight, third.in_flight, fourth.in_flight, arrivals, seconds, trial_stats.start.rate, quickest_s
    )


def judge_backlog(trial_stats: TrialStats) -> Judgement | None:
    growth = growth_of(trial_stats)
    if not (growth and growth.keeps_growing):
        return None
    grew = BacklogGrew(growth.before, growth.after, growth.served_per_s)
    if trial_stats.cpu_bound:
        return Judgement("inconclusive", StopReason.CLIENT_SATURATED, grew)
    if not growth.has_filled:
        return Judgement("inconclusive", StopReason.LEVEL_NOT_REACHED, grew)
    return Judgement("failed", "backlog", grew)
