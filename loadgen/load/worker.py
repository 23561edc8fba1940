"""A share of a trial, sent from another process: a local child, or a Ray actor.

Run as a module, it serves calls from its parent over an inherited socket.
"""

import asyncio
import os
import socket
import sys
import tempfile
from pathlib import Path
from time import monotonic

from loadgen.load.engine import Engine
from loadgen.load.machine import run_loop
from loadgen.load.wire import Call, Order, Poll, Reply, Stamped, frame, read_frame
from loadgen.model.job import Job
from loadgen.model.request import Source
from loadgen.model.traffic import LoadEvent
from loadgen.model.trial import Trial
from loadgen.net.client import Http
from loadgen.version import __version__

ORPHAN_S = 3.0  # with no poll for this long, the coordinator is taken for dead
_WATCH_S = 0.25  # adds little to that limit


class Worker:
    """For each trial it is called to `prepare`, then to `go`, and then polled until it is done."""

    def __init__(self) -> None:
        self._events: list[Stamped] = []
        self._http: Http | None = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._orphaned = False

    async def clock(self) -> tuple[float, str]:
        """Its time and version. A bare tuple, so that a coordinator of any version can read it."""
        return monotonic(), __version__

    async def append_file(self, name: str, chunk: bytes) -> str:
        """Gives the file's path on this machine."""
        if self._folder is None:
            self._folder = tempfile.TemporaryDirectory(prefix="loadgen-")
        path = Path(self._folder.name, name)
        with path.open("ab") as file:
            file.write(chunk)
        return str(path)

    async def prepare(self, job: Job, source: Source, trial: Trial, reuse: bool) -> None:
        """Returns once this worker's part of the opening burst is built and connected."""
        if self._http is None:
            self._http = Http(job.target)
        if not reuse:
            self._http.transport.reuse = False
        self._origin = job.origin
        self._armed = asyncio.Event()
        self._start: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        self._engine = Engine(job, self._http, source, trial, self._keep)
        self._task = asyncio.create_task(self._engine.run(self._wait_for_start))
        self._task.add_done_callback(lambda _: self._armed.set())  # it may fail before it is armed
        await self._armed.wait()

    async def _wait_for_start(self) -> float:
        self._armed.set()
        start = await self._start
        await asyncio.sleep(start - monotonic())
        return start

    def _keep(self, event: LoadEvent) -> None:
        self._events.append(Stamped(monotonic() - self._origin, event))

    async def go(self, at_s: float) -> None:
        self._polled = monotonic()
        self._start.set_result(self._origin + at_s)
        self._watch()

    def _watch(self) -> None:
        """Load must not go on with nobody there to stop it."""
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


async def _answer(worker: Worker, call: Call) -> bytes:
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


if __name__ == "__main__":
    run_loop(lambda: _serve(int(sys.argv[1])))
