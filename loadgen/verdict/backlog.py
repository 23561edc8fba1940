"""Whether the server kept up with a rate. It did not if the requests in flight kept piling up."""

import math
from typing import NamedTuple

from loadgen.errors import StopReason
from loadgen.model.judgement import BacklogGrew, Judgement
from loadgen.store.stats import figure
from loadgen.store.tally import Tally

_LEAST_SHARE = 0.02  # of the arrivals must pile up. Less would take a very long trial to tell from none.
_DEVIATIONS = 1.5  # of the number in flight, which varies by its square root
_PILING_SHARE = 0.1  # of the arrivals. So many are an overload, however unevenly they came.
# The second half of the rise over the first. Overload is a straight line, and a batch that only fills up levels off.
_STEADY = 0.4
_PLAINLY_STEADY = 0.8
_CLEAR_DEVIATIONS = 3  # of a queue that wanders, as one does right at the limit
_HOPELESS_SHARE = 0.5  # of the arrivals pile up, which no filling batch explains
_CLOSE_FACTOR = 1.5
_LATENCIES_TO_FILL = 4  # in a shorter trial, the server is still filling up in its second quarter


class Growth(NamedTuple):
    """Requests in flight in the last three quarters of a trial. In the first, the server fills up."""

    before: float
    middle: float
    after: float
    arrivals: float  # from the first of these to the last
    seconds: float
    rate: float
    quickest_s: float  # of its requests

    @property
    def rise(self) -> float:
        return self.after - self.before

    @property
    def served_per_s(self) -> float:
        return (self.arrivals - self.rise) / self.seconds

    @property
    def allowed(self) -> float:
        return max(_LEAST_SHARE * self.arrivals, 1 + _DEVIATIONS * math.sqrt(self.before))

    def is_steady(self, share: float) -> bool:
        return self.after - self.middle >= share * (self.middle - self.before)

    @property
    def keeps_growing(self) -> bool:
        """Random arrivals may have been more than the rate, and a server that served the rate has kept up."""
        goes_on = self.is_steady(_STEADY) or self.rise > _PILING_SHARE * self.arrivals
        return self.rise > self.allowed and goes_on and self.served_per_s < self.rate

    @property
    def has_filled(self) -> bool:
        return 2 * self.seconds >= _LATENCIES_TO_FILL * self.quickest_s

    @property
    def is_hopeless(self) -> bool:
        return self.is_clear and self.rise >= _HOPELESS_SHARE * self.arrivals

    @property
    def is_clear(self) -> bool:
        beyond_luck = self.rise > _CLEAR_DEVIATIONS * math.sqrt(self.arrivals)
        return self.keeps_growing and self.has_filled and beyond_luck and self.is_steady(_PLAINLY_STEADY)

    @property
    def is_close(self) -> bool:
        return self.allowed / _CLOSE_FACTOR < self.rise < self.allowed * _CLOSE_FACTOR


def growth_of(tally: Tally) -> Growth | None:
    quarters = tally.backlog.quarters() if tally.backlog else []
    if not (quarters and tally.start.rate):
        return None
    _, second, third, fourth = quarters
    arrivals = second.requests / 2 + third.requests + fourth.requests / 2
    seconds = fourth.at_s - second.at_s
    quickest_s = (figure(tally.stats.latency, "p0") or 0) / 1000
    return Growth(second.in_flight, third.in_flight, fourth.in_flight, arrivals, seconds, tally.start.rate, quickest_s)


def judge_backlog(tally: Tally) -> Judgement | None:
    growth = growth_of(tally)
    if not (growth and growth.keeps_growing):
        return None
    grew = BacklogGrew(growth.before, growth.after, growth.served_per_s)
    if tally.cpu_bound:
        return Judgement("inconclusive", StopReason.CLIENT_SATURATED, grew)
    if not growth.has_filled:
        return Judgement("inconclusive", StopReason.LEVEL_NOT_REACHED, grew)
    return Judgement("failed", "backlog", grew)
