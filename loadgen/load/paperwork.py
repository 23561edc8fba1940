"""Reports that wait their turn. When many answers end together, their users send again before any is checked."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from loadgen.model.traffic import LoadEvent

_LONGEST_WAIT_S = 0.5  # outlasts a wave of a few thousand endings, and is all that a kill can lose
_SLICE_S = 0.001  # then reads and sends get their turn


class _Waiting(NamedTuple):
    due: float
    write: Callable[[], LoadEvent]


class Paperwork:
    """Events keep their order, since what was in flight is counted from it."""

    def __init__(self, emit: Callable[[LoadEvent], None], is_rushed: Callable[[], bool]) -> None:
        self._emit = emit
        self._is_rushed = is_rushed
        self._waiting: deque[_Waiting] = deque()
        self._is_urgent = False
        self._has_work = asyncio.Event()

    def put_off(self, write: Callable[[], LoadEvent]) -> None:
        self._waiting.append(_Waiting(monotonic() + _LONGEST_WAIT_S, write))
        self._has_work.set()

    def emit(self, event: LoadEvent) -> None:
        if self._waiting:
            self.put_off(lambda: event)
        else:
            self._emit(event)

    def hurry(self) -> None:
        """For a failure, which may have to stop the trial."""
        self._is_urgent = bool(self._waiting)

    async def run(self) -> None:
        """Until cancelled."""
        while True:
            await self._has_work.wait()
            await asyncio.sleep(0)
            slice_end = monotonic() + _SLICE_S
            while self._waiting and self._is_time(slice_end):
                self._emit(self._waiting.popleft().write())
            if not self._waiting:
                self._is_urgent = False
                self._has_work.clear()

    def _is_time(self, slice_end: float) -> bool:
        """What is overdue goes whatever it takes, or a full core would let the pile grow without end."""
        now = monotonic()
        if now >= self._waiting[0].due:
            return True
        return now < slice_end and (self._is_urgent or not self._is_rushed())

    def finish(self) -> None:
        while self._waiting:
            self._emit(self._waiting.popleft().write())
