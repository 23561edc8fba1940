"""A worker sends its share of a trial from another process: a local child, or a Ray actor.

A child takes calls from the coordinator over an inherited socket.
"""

import asyncio
import os
import pickle
import socket
import struct
import sys
import tempfile
from enum import Enum, auto
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from msgspec import Struct

from loadgen.load.engine import Engine
from loadgen.load.machine import run_loop
from loadgen.model.answers import LoadEvent
from loadgen.model.endpoint import Job
from loadgen.model.request import Source
from loadgen.model.trial import Trial
from loadgen.net.client import Http
from loadgen.version import __version__

ORPHAN_S = 3.0  # with no poll for this long, the coordinator is taken for dead
_WATCH_S = 0.25  # adds little to that limit
_LENGTH = struct.Struct("!Q")


class Order(Enum):
    GO_ON = auto()
    STOP = auto()
    ABORT = auto()


class TimedEvent(Struct, gc=False):
    at_s: float  # since the run's start
    event: LoadEvent


class Poll(NamedTuple):
    events: list[TimedEvent]  # since the last poll
    complete_to_s: float | None  # no earlier event is still to come. It is None once the worker is done.


class WorkerCall(NamedTuple):
    method: str
    arguments: tuple[object, ...]


class Reply(NamedTuple):
    result: Any = None
    error: str | None = None


def frame(message: WorkerCall | Reply) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


async def read_frame(reader: asyncio.StreamReader) -> Any:
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return pickle.loads(await reader.readexactly(length))


class Worker:
    """Runs an `Engine` for the coordinator, which calls `prepare`, then `go`, then `poll` until the trial is done."""

    def __init__(self) -> None:
        self._events: list[TimedEvent] = []
        self._http: Http | None = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._orphaned = False

    async def clock(self) -> tuple[float, str]:
        """Return this worker's time and version. It is a bare tuple, so that any version can read it."""
        return monotonic(), __version__

    async def append_file(self, name: str, chunk: bytes) -> str:
        """Write part of a copied file, and return its path on this machine."""
        if self._folder is None:
            self._folder = tempfile.TemporaryDirectory(prefix="loadgen-")
        path = Path(self._folder.name, name)
        with path.open("ab") as file:
            file.write(chunk)
        return str(path)

    async def prepare(self, job: Job, source: Source, trial: Trial, reuse: bool) -> None:
        """Return once this worker's part of the opening burst is built and connected."""
        if self._http is None:
            self._http = Http(job.target)
        if not reuse:
            self._http.transport.reuse = False
        self._origin = job.origin
        self._ready = asyncio.Event()
        self._start: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        self._engine = Engine(job, self._http, source, trial, self._keep)
        self._task = asyncio.create_task(self._engine.run(self._wait_for_start))
        self._task.add_done_callback(lambda _: self._ready.set())  # it may fail before it is ready
        await self._ready.wait()

    async def _wait_for_start(self) -> float:
        self._ready.set()
        start = await self._start
        await asyncio.sleep(start - monotonic())
        return start

    def _keep(self, event: LoadEvent) -> None:
        self._events.append(TimedEvent(monotonic() - self._origin, event))

    async def go(self, at_s: float) -> None:
        self._polled = monotonic()
        self._start.set_result(self._origin + at_s)
        self._watch()

    def _watch(self) -> None:
        """Abort if the coordinator has gone, since nobody could stop the load then."""
        if self._task.done():
            return
        if monotonic() - self._polled > ORPHAN_S:
            self._orphaned = True
            self._engine.abort()
        asyncio.get_running_loop().call_later(_WATCH_S, self._watch)

    async def poll(self, order: Order) -> Poll:
        self._polled = monotonic()
        if self._orphaned:
            raise RuntimeError(f"it heard nothing from the coordinator for {ORPHAN_S:g}s and stopped")
        if order is Order.ABORT:
            self._engine.abort()
        elif order is Order.STOP:
            self._engine.stop()
        events = self._events
        self._events = []
        if self._task.done():
            self._task.result()  # raises what the engine raised
            return Poll(events, complete_to_s=None)
        return Poll(events, complete_to_s=monotonic() - self._origin)

    async def close(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()


async def _answer(worker: Worker, call: WorkerCall) -> bytes:
    try:
        method = getattr(worker, call.method)
        return frame(Reply(result=await method(*call.arguments)))
    except Exception as error:
        return frame(Reply(error=repr(error)))


async def _serve(descriptor: int) -> None:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=descriptor))
    worker = Worker()
    try:
        while True:
            call = await read_frame(reader)
            writer.write(await _answer(worker, call))
    finally:
        os._exit(0)  # the parent has gone, so nothing may go on sending


def main() -> None:
    """Run a local worker, on the socket whose descriptor is the first argument."""
    run_loop(lambda: _serve(int(sys.argv[1])))
