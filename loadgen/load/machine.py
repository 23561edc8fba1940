"""Prepares this process for load, and measures whether it keeps up."""

import asyncio
import gc
import os
import resource
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from time import monotonic, process_time
from typing import TypeVar

import anyio

from loadgen.model.answers import ClientLagSample

T = TypeVar("T")

_STANDARD_DESCRIPTORS = 3
_DESCRIPTORS_PER_CONNECTION = 2  # the next request may connect before the last has closed
_SPARE_DESCRIPTORS = 256  # for the journal, probes and pipes
_OBJECTS_PER_REQUEST = 200  # twice what an open request holds
_SPARE_OBJECTS = 20_000  # fewer are not worth a pass of the collector

_TICK_S = 0.02  # short enough to catch a lag that would show in a TTFT
_LAG_SAMPLE_S = 1.0  # long enough for a share of the CPU to mean something
_SHORTEST_LAG_SAMPLE_S = 1e-6  # the last sample may follow another at once, and its length is a divisor


def run_loop(main: Callable[[], Awaitable[T]]) -> T:
    fill_closed_descriptors()
    return anyio.run(main, backend_options={"use_uvloop": find_spec("uvloop") is not None})


def fill_closed_descriptors() -> None:
    """Open /dev/null on closed standard streams. A socket would get that number, and uvloop aborts on closing it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) < _STANDARD_DESCRIPTORS:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def raise_descriptor_limit(connections: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS_PER_CONNECTION * connections + _SPARE_DESCRIPTORS
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and wanted > soft:
        with suppress(ValueError, OSError):  # running out is then reported as a client error
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextmanager
def manual_collection() -> Iterator[None]:
    """Turn automatic garbage collection off. It holds up reads for tens of milliseconds, and finds nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def collect_garbage(open_requests: int) -> None:
    """Collect once more objects have piled up than the open requests explain, as after many errors."""
    new_objects = gc.get_count()[0]
    if new_objects > _SPARE_OBJECTS + _OBJECTS_PER_REQUEST * open_requests:
        gc.collect()


class LagMonitor:
    """Measures loadgen's own delay, so that it is not blamed on the server.

    It sleeps for a fixed tick. How late it wakes is how long a token could have waited to be read.
    """

    def __init__(self, emit: Callable[[ClientLagSample], None], on_tick: Callable[[float], None]) -> None:
        self._emit = emit
        self._on_tick = on_tick
        self._last_tick = 0.0
        self._lag_sample_start = 0.0
        self._cpu_before = 0.0
        self._worst_lag_s = 0.0

    async def run(self, start: float) -> None:
        """Run until cancelled. The first lag counts from `start`, so that it covers the opening burst."""
        self._last_tick = start
        self._begin_lag_sample(monotonic())
        try:
            while True:
                await asyncio.sleep(_TICK_S)
                now = monotonic()
                self._note_lag(now)
                if now - self._lag_sample_start >= _LAG_SAMPLE_S:
                    self._emit_lag_sample(now)
                    self._begin_lag_sample(now)
                self._on_tick(now)
        finally:
            now = monotonic()
            self._note_lag(now)
            self._emit_lag_sample(now + _SHORTEST_LAG_SAMPLE_S)

    def _note_lag(self, now: float) -> None:
        self._worst_lag_s = max(self._worst_lag_s, now - self._last_tick - _TICK_S)
        self._last_tick = now

    def _begin_lag_sample(self, now: float) -> None:
        self._lag_sample_start = now
        self._cpu_before = process_time()
        self._worst_lag_s = 0.0

    def _emit_lag_sample(self, now: float) -> None:
        seconds = now - self._lag_sample_start
        cpu = (process_time() - self._cpu_before) / seconds
        self._emit(ClientLagSample(lag_ms=round(self._worst_lag_s * 1000, 1), cpu=round(cpu, 2), seconds=seconds))
