"""The levels of a ramp, and what a trial at each of them is."""

import math
from dataclasses import dataclass

from loadgen.model.axis import CONCURRENCY, RATE, Axis
from loadgen.model.trial import HOLD, RESEND, Phase, Trial

_NEAR = 1.25  # the first step from a level that was given as a hint
_RATE_DIGITS = (2, 3, 4, 6)  # the roundest that lies well inside the bracket
_INSIDE = 0.15  # of the bracket's width, from its middle
# A rate is held for so many requests and so many idle latencies. A long trial shows an overload of about 4%.
_SHORT_RATE = (24, 8)
_FULL_RATE = (400, 60)


@dataclass(frozen=True)
class Ladder:
    levels: list[float]  # to climb
    rounds: int = 3
    level_duration: float | None = None
    resolution: float = 1
    tolerates_errors: bool = False
    axis: Axis = CONCURRENCY
    least: float = 1  # no bisection goes lower
    share: float = 0.0  # a resolution as a share of the level, where that is coarser
    hinted: bool = False  # the boundary is likely near the first level
    enough: int = 0  # requests, for the percentiles of the SLOs
    users: int = 1  # on a length axis
    thinks: bool = False  # its users pause
    arrivals: str = "poisson"
    idle_latency_s: float = 0.0

    def trial(self, phase: Phase, level: float, at_least: int, fresh: bool, full: bool = False) -> Trial:
        """Unless `full`, it is short, and a miss that luck could explain decides nothing."""
        trial = Trial(phase=phase, whole_conversations=True, fresh=fresh, stop_at_failure=True)
        if self.axis is RATE:
            trial.rate = level
            trial.arrivals = self.arrivals
        else:
            trial.concurrency = self.in_flight(level)
            trial.length = int(level) if self.axis.length else None
        if phase == RESEND:
            trial.requests = at_least
            return trial
        full_size = self.full_size(level)
        if full and full_size:
            trial.requests = max(self._usual_size(level), at_least, full_size)
            trial.decisive_from = self._usual_size(level)
            return trial
        trial.full_size = full_size if phase != HOLD else None
        if self.level_duration and phase != HOLD:
            trial.duration = self.level_duration
        elif self._is_one_burst and phase != HOLD:
            trial.requests = trial.concurrency
        else:
            trial.requests = max(self._usual_size(level), at_least)
        return trial

    def full_size(self, level: float) -> int | None:
        """The requests that it takes to judge a level as a whole. None where nothing is judged so."""
        if self.axis is RATE:
            by_duration = math.ceil(level * (self.level_duration or 0))
            return max(self.enough, by_duration or self._rate_size(level, *_FULL_RATE))
        return None if self._is_one_burst else self.enough or None

    def in_flight(self, level: float) -> int:
        if self.axis is RATE:
            return math.ceil(level * self.idle_latency_s) or 1
        return self.users if self.axis.length else int(level)

    def middle(self, low: float, high: float) -> float | None:
        """The next level to try, where `low` is 0 until one has passed. None once the bracket is narrow enough."""
        if not low:
            lower = high / _NEAR if self.hinted else high / 2
            return max(self.least, self._rounded(lower, 0, high)) if high > self.least else None
        if high - low <= self.width(low):
            return None
        return self._rounded((low + high) / 2, low, high)

    def width(self, level: float) -> float:
        return max(self.resolution, self.share * level)

    @property
    def _is_one_burst(self) -> bool:
        """And never a closed loop."""
        return self.rounds == 1 and self.axis is not RATE

    def _usual_size(self, level: float) -> int:
        if self.axis is RATE:
            return self._rate_size(level, *_SHORT_RATE)
        return self.rounds * self.in_flight(level)

    def _rate_size(self, rate: float, requests: int, latencies: int) -> int:
        return max(requests, math.ceil(latencies * rate * self.idle_latency_s))

    def _rounded(self, level: float, low: float, high: float) -> float:
        if self.axis.whole:
            return math.floor(level)
        rounder = (float(f"{level:.{digits}g}") for digits in _RATE_DIGITS)
        return next((each for each in rounder if abs(each - level) <= _INSIDE * (high - low)), level)


def doubling(top: float, first: float = 1) -> list[float]:
    levels = []
    while first < top:
        levels.append(first)
        first *= 2
    return [*levels, top]


def from_hint(hint: float, top: float, axis: Axis) -> list[float]:
    above = math.ceil(_NEAR * hint) if axis.whole else float(f"{_NEAR * hint:.3g}")
    return [hint, *doubling(top, above)] if hint < top else [top]
