"""How many requests each arrival of an open loop found in flight, over time and in bounded memory."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from msgspec import UNSET

from loadgen.model.record import Record

_MOST_SLICES = 256
_QUARTERS = 4


class Quarter(NamedTuple):
    """Of a trial's requests, in the order in which they left."""

    requests: int
    at_s: float  # their mean time
    in_flight: float


@dataclass
class _Slice:
    requests: int = 0
    at_s: float = 0.0  # sums
    in_flight: int = 0

    def add(self, other: "_Slice") -> None:
        self.requests += other.requests
        self.at_s += other.at_s
        self.in_flight += other.in_flight


class Backlog:
    def __init__(self, start_s: float, rate: float) -> None:
        self._start_s = start_s
        self._width_s = 1 / rate / 2
        self._slices: dict[int, _Slice] = {}

    def add(self, record: Record) -> None:
        if record.backlog is UNSET:  # such as a later turn, which is no arrival
            return
        at_s = max(0.0, record.start_s - self._start_s)
        while at_s >= _MOST_SLICES * self._width_s:
            self._widen()
        self._slices.setdefault(int(at_s / self._width_s), _Slice()).add(_Slice(1, at_s, record.backlog))

    def quarters(self) -> list[Quarter]:
        """Empty where the requests are too few, or too bunched, to fill all four."""
        slices = [self._slices[place] for place in sorted(self._slices)]
        requests = sum(each.requests for each in slices)
        sums = [_Slice() for _ in range(_QUARTERS)]
        for each, so_far in zip(slices, accumulate(each.requests for each in slices), strict=True):
            middle = so_far - each.requests / 2
            sums[int(_QUARTERS * middle / requests)].add(each)
        if not all(each.requests for each in sums):
            return []
        return [Quarter(each.requests, each.at_s / each.requests, each.in_flight / each.requests) for each in sums]

    def _widen(self) -> None:
        self._width_s *= 2
        narrow = self._slices
        self._slices = {}
        for place, each in narrow.items():
            self._slices.setdefault(place // 2, _Slice()).add(each)
