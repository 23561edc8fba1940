"""Watch whether this process keeps up, so that its own delay is not blamed on the server."""

import asyncio
from collections.abc import Callable
from time import monotonic, process_time

from loadgen.model.traffic import Pulse

_TICK_S = 0.02  # short enough to catch a lag that would show in a TTFT
_PULSE_S = 1.0  # long enough for a share of the CPU to mean something
_SHORTEST_PULSE_S = 1e-6  # the last pulse may follow another at once, and its length is a divisor


class Monitor:
    """Wakes on a fixed tick. How late it wakes is how long a token could have lain unread."""

    def __init__(self, emit: Callable[[Pulse], None], on_tick: Callable[[float], None]) -> None:
        self._emit = emit
        self._on_tick = on_tick
        self._last_tick = 0.0
        self._pulse_start = 0.0
        self._cpu_before = 0.0
        self._worst_lag_s = 0.0

    async def run(self, start: float) -> None:
        """Until cancelled. The first lag counts from `start`, so that it covers the opening burst."""
        self._last_tick = start
        self._begin_pulse(monotonic())
        try:
            while True:
                await asyncio.sleep(_TICK_S)
                now = monotonic()
                self._note_lag(now)
                if now - self._pulse_start >= _PULSE_S:
                    self._emit_pulse(now)
                    self._begin_pulse(now)
                self._on_tick(now)
        finally:
            now = monotonic()
            self._note_lag(now)
            self._emit_pulse(now + _SHORTEST_PULSE_S)

    def _note_lag(self, now: float) -> None:
        self._worst_lag_s = max(self._worst_lag_s, now - self._last_tick - _TICK_S)
        self._last_tick = now

    def _begin_pulse(self, now: float) -> None:
        self._pulse_start = now
        self._cpu_before = process_time()
        self._worst_lag_s = 0.0

    def _emit_pulse(self, now: float) -> None:
        seconds = now - self._pulse_start
        cpu = (process_time() - self._cpu_before) / seconds
        self._emit(Pulse(lag_ms=round(self._worst_lag_s * 1000, 1), cpu=round(cpu, 2), seconds=seconds))
