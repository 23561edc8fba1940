"""A share of a trial, sent from another process: a local child, or a Ray actor.

Run as a module, it serves calls from its parent over an inherited socket.
"""

import asyncio
import os
import pickle
import socket
import struct
import sys
import tempfile
from pathlib import Path
from time import monotonic
from typing import Any

from loadgen.load.engine import Engine
from loadgen.load.machine import run_loop
from loadgen.model import Job, LoadEvent, Source, Trial
from loadgen.net.client import Http
from loadgen.version import __version__

ORPHAN_S = 3.0  # with no poll for this long, the coordinator is taken for dead
_LENGTH = struct.Struct("!Q")
Stamped = tuple[float, LoadEvent]


class Worker:
    def __init__(self) -> None:
        self._events: list[Stamped] = []
        self._http: Http | None = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._orphaned = False

    async def clock(self) -> tuple[float, str]:
        return monotonic(), __version__

    async def append_file(self, name: str, chunk: bytes) -> str:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="loadgen-")
        with Path(self._folder.name, name).open("ab") as file:
            file.write(chunk)
        return file.name

    async def prepare(self, job: Job, source: Source, trial: Trial, reuse: bool) -> None:
        """Returns once this worker's part of the opening burst is built and connected."""
        self._http = self._http or Http(job.target)
        self._http.transport.reuse &= reuse
        self._origin, armed = job.origin, asyncio.Event()
        self._start: asyncio.Future[float] = asyncio.get_running_loop().create_future()

        async def start() -> float:
            armed.set()
            await asyncio.sleep((at := await self._start) - monotonic())
            return at

        def emit(event: LoadEvent) -> None:
            self._events.append((monotonic() - job.origin, event))

        self._engine = Engine(job, self._http, source, trial, emit)
        self._task = asyncio.create_task(self._engine.run(start))
        self._task.add_done_callback(lambda _: armed.set())
        await armed.wait()

    async def go(self, at_s: float) -> None:
        self._polled = monotonic()
        self._start.set_result(self._origin + at_s)
        self._watch()

    def _watch(self) -> None:
        if self._task.done():
            return
        if monotonic() - self._polled > ORPHAN_S:
            self._orphaned = True
            self._engine.abort()
        asyncio.get_running_loop().call_later(0.25, self._watch)

    async def poll(self, order: str | None) -> tuple[list[Stamped], float | None]:
        """The events since the last poll, and the time up to which they are complete: None once it is done."""
        self._polled = monotonic()
        if self._orphaned:
            raise RuntimeError(f"it heard nothing from the coordinator for {ORPHAN_S:g}s and stopped")
        if order:
            (self._engine.abort if order == "abort" else self._engine.stop)()
        events, self._events = self._events, []
        return events, self._task.result() if self._task.done() else monotonic() - self._origin

    async def close(self) -> None:
        if self._folder:
            self._folder.cleanup()


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


async def read_frame(reader: asyncio.StreamReader) -> Any:
    return pickle.loads(await reader.readexactly(_LENGTH.unpack(await reader.readexactly(_LENGTH.size))[0]))


async def _serve(descriptor: int) -> None:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=descriptor))
    worker = Worker()
    try:
        while True:
            method, arguments = await read_frame(reader)
            try:
                writer.write(frame((True, await getattr(worker, method)(*arguments))))
            except Exception as error:
                writer.write(frame((False, repr(error))))
    finally:
        os._exit(0)  # the parent has gone, so nothing may go on sending


if __name__ == "__main__":
    run_loop(lambda: _serve(int(sys.argv[1])))
