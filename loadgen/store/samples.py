"""Enough single requests to look for a pattern in the errors, in bounded memory."""

import math
from collections import deque
from typing import Generic, NamedTuple, TypeVar

from loadgen.model.record import BLAMELESS, Record

_T = TypeVar("_T")
_MOST_RECORDS = 256  # each may hold kilobytes of error
_MOST_REFUSALS = 1000
_MOST_SERVED = 2000
_LEAD_UP = 1000  # requests served before the first error, which a limiter still remembers
_STRAY = 10  # fewer errors than this, in all the requests that an episode can hold, were not the start of anything


class Thinned(Generic[_T]):
    """Every item, then every second one, and so on: an even sample, and the same one each time."""

    def __init__(self, limit: int) -> None:
        self.items: list[_T] = []
        self.seen = 0
        self._limit = limit
        self._stride = 1

    def add(self, item: _T) -> None:
        if self.seen % self._stride == 0:
            self.items.append(item)
        self.seen += 1
        if len(self.items) > self._limit:
            self.items = self.items[::2]
            self._stride *= 2


class Span(NamedTuple):
    start_s: float
    end_s: float
    in_flight: int


class Episode:
    """One trial from its first refusal on: when requests were served, and when they were turned away."""

    def __init__(self, first: Record, lead_up: list[Span]) -> None:
        self.first = first
        self.served = lead_up
        self.refused: Thinned[Span] = Thinned(_MOST_REFUSALS)
        self.arrivals: list[tuple[float, bool]] = []  # unthinned, and so shorter: when, and whether it was refused
        # A list that is full still takes what had begun by then, or it would lack just the slow requests.
        self.until_s = math.inf
        self._arrivals_until_s = math.inf

    @property
    def stray(self) -> bool:
        return self.until_s < math.inf and self.refused.seen < _STRAY

    def add(self, span: Span, refused: bool) -> None:
        if span.start_s > self.until_s:
            return
        if refused:
            self.refused.add(span)
        else:
            self.served.append(span)
        if self.first.start_s <= span.start_s <= self._arrivals_until_s:
            self.arrivals.append((span.start_s, refused))
        if len(self.served) >= _LEAD_UP + _MOST_SERVED:
            self.until_s = min(self.until_s, span.end_s)
        if len(self.arrivals) >= _MOST_SERVED:
            self._arrivals_until_s = min(self._arrivals_until_s, span.end_s)


class Samples:
    def __init__(self) -> None:
        self.ok: Thinned[Record] = Thinned(_MOST_RECORDS)
        self.counted: Thinned[Record] = Thinned(_MOST_RECORDS)  # errors that are held against the server
        self.allowed: Thinned[Record] = Thinned(_MOST_RECORDS)
        self._trial = 0
        self._recent: deque[Span] = deque(maxlen=_LEAD_UP)
        self._current: Episode | None = None
        self._richest: Episode | None = None  # of the earlier ones

    @property
    def errors(self) -> list[Record]:
        return self.counted.items or self.allowed.items

    @property
    def episode(self) -> Episode | None:
        """The one with the most refusals."""
        episodes = [episode for episode in (self._richest, self._current) if episode]
        return max(episodes, key=lambda episode: episode.refused.seen, default=None)

    def add(self, record: Record, failed: bool) -> None:
        if record.outcome == "ok":
            self.ok.add(record)
        elif record.outcome not in BLAMELESS:
            (self.counted if failed else self.allowed).add(record)
        if record.trial != self._trial:
            self._trial = record.trial
            self._recent.clear()
            self._close_episode()
        if record.outcome != "client_error":
            self._follow(record)

    def _follow(self, record: Record) -> None:
        span = Span(record.start_s, record.end_s, record.in_flight)
        refused = record.outcome in ("throttled", "server_error")
        if refused and self._current and self._current.stray:
            self._close_episode()
        if refused and not self._current:
            self._current = Episode(record, list(self._recent))
        if self._current:
            self._current.add(span, refused)
        if not refused:
            self._recent.append(span)

    def _close_episode(self) -> None:
        self._richest = self.episode
        self._current = None
