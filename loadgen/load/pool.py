"""Splits a trial across workers, and merges their events into the stream that one process would have emitted."""

import asyncio
import dataclasses
import logging
import math
import os
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

import anyio
from msgspec.structs import replace

from loadgen.errors import Inconclusive, UsageError
from loadgen.load.worker import Order, Poll, Reply, TimedEvent, Worker, WorkerCall, frame, read_frame
from loadgen.model.answers import LoadEvent
from loadgen.model.endpoint import Job
from loadgen.model.request import Source
from loadgen.model.trial import Trial
from loadgen.text import one_line
from loadgen.units import plural
from loadgen.version import __version__
from loadgen.workload.data.source import DataSource

_REASON = "worker_lost"
_READ_BUFFER = 4 << 20  # a poll carries request bodies, and the default would pause it every 128 kB
_CLOSE_S = 1.0  # a worker that takes longer to delete its files is killed anyway
_REACH_HEAD_S = 10.0  # enough for any head node that is up
_POLL_S = 0.04  # how late the coordinator may hear of a failure
_POLLS_AFTER_ABORT = 50  # about two seconds for the last records
_ANSWER_S = 5.0  # a worker that is silent for longer is lost
_START_S = 120.0  # a cluster may have to place the worker first
_PREPARE_S = 1800.0  # a large data file may have to be copied first
_CLOCK_READINGS = 5  # so that one of them is likely to meet no delay
_COPY_CHUNK = 8 << 20  # a data file need not fit in memory
# The start is set this far ahead, so that every worker hears of it in time.
_NOTICE_S = 0.03
_NOTICE_ROUND_TRIPS = 3


class WorkerLink(Protocol):
    """Calls the methods of a `Worker` in another process."""

    remote: bool  # it may have another clock, and other files

    async def call(self, method: str, *arguments: object) -> Any: ...
    async def close(self) -> None: ...


class ChildLink:
    """Starts a worker as a child process, and calls it over a socket."""

    remote = False

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        import_path = os.pathsep.join(path or "." for path in sys.path)
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", "from loadgen.load.worker import main; main()", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to the coordinator, which collects their last records
                env=os.environ | {"PYTHONPATH": import_path},
            )
        self._writer: asyncio.StreamWriter | None = None

    async def call(self, method: str, *arguments: object) -> Any:
        if self._writer is None:
            self._reader, self._writer = await asyncio.open_connection(sock=self._socket, limit=_READ_BUFFER)
        self._writer.write(frame(WorkerCall(method, arguments)))
        try:
            reply: Reply = await read_frame(self._reader)
        except (EOFError, OSError):
            raise RuntimeError("its process ended") from None
        if reply.error is not None:
            raise RuntimeError(reply.error)
        return reply.result

    async def close(self) -> None:
        if self._writer is None:
            self._socket.close()
        else:
            self._writer.close()
        self._child.kill()
        self._child.wait()


class RayLink:
    """Calls a worker that is a Ray actor."""

    remote = True

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def call(self, method: str, *arguments: object) -> Any:
        return await getattr(self._actor, method).remote(*arguments)

    async def close(self) -> None:
        import ray

        with suppress(Exception), anyio.move_on_after(_CLOSE_S):
            await self.call("close")
        with suppress(Exception):
            ray.kill(self._actor)


def check_ray(address: str) -> None:
    """Raise `UsageError` if --ray cannot work."""
    if not find_spec("ray"):
        raise UsageError("--ray needs Ray.", "Install loadgen with its extra: pip install '.[ray]' in its checkout.")
    if address == "local":
        raise UsageError("--ray joins a cluster that is already running.", "For this machine alone, use --workers N.")


def ray_links(address: str, count: int | None, cleanup: ExitStack) -> list[WorkerLink]:
    """Join the cluster and start `count` workers, or one for each free CPU. It blocks while it connects."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    try:
        if not ray.is_initialized():
            _reach_head(address)
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            cleanup.callback(ray.shutdown)
    except Exception as error:
        message = f"Cannot join the Ray cluster at {address}: {one_line(str(error))}"
        hint = "Check the address and the cluster's token with `ray status`."
        raise Inconclusive(message, hint, reason=_REASON) from None
    if not count:
        free_cpus = int(ray.available_resources().get("CPU", 1))
        count = max(1, free_cpus)
    cpus = int(ray.cluster_resources().get("CPU", 0))
    if count > cpus:  # Ray would hold back the actors that do not fit, and say nothing
        hint = "Each worker needs one. Lower --workers, or add nodes."
        raise Inconclusive(f"The Ray cluster has {plural(cpus, 'CPU')}.", hint, reason=_REASON)
    actor = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(Worker)
    return [RayLink(actor.remote()) for _ in range(count)]


def _reach_head(address: str) -> None:
    """Fail quickly on a wrong address, which Ray itself would try for ten minutes."""
    if "://" not in address:
        address = f"//{address}"
    head = urlsplit(address)
    if head.port:
        socket.create_connection((head.hostname, head.port), timeout=_REACH_HEAD_S).close()


async def _from_all(calls: Iterable[Awaitable[Any]], timeout: float = _ANSWER_S) -> list[Any]:
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        with anyio.fail_after(timeout):
            return await asyncio.gather(*tasks)
    except TimeoutError:
        raise _worker_lost(f"no answer in {timeout:g}s") from None
    except Exception as error:
        raise _worker_lost(one_line(str(error))) from None
    finally:
        for task in tasks:
            task.cancel()


class _ClockReading(NamedTuple):
    round_trip: float
    offset: float


async def _read_clock(link: WorkerLink) -> _ClockReading:
    """Measure a remote worker's clock offset. The quickest of a few round trips has the smallest error."""
    if not link.remote:
        return _ClockReading(round_trip=0.0, offset=0.0)
    readings = []
    for _ in range(_CLOCK_READINGS):
        sent = monotonic()
        theirs, _version = await link.call("clock")
        round_trip = monotonic() - sent
        readings.append(_ClockReading(round_trip, offset=theirs - sent - round_trip / 2))
    return min(readings)


class WorkerPool:
    """Starts and stops the workers of one run."""

    def __init__(self) -> None:
        self.links: list[WorkerLink] = []
        self.offsets: dict[WorkerLink, float] = {}  # how far each worker's clock is ahead of ours
        self.round_trip = 0.0  # to the farthest worker
        self._copies: dict[tuple[WorkerLink, str], str] = {}
        self._cleanup = ExitStack()

    async def start(self, count: int | None, ray: str | None) -> None:
        """Start workers until there are `count` in all."""
        if ray:
            self.links = await anyio.to_thread.run_sync(ray_links, ray, count, self._cleanup, abandon_on_cancel=True)
        else:
            self.links += [ChildLink() for _ in range(len(self.links), count or 1)]
        answers = await _from_all((link.call("clock") for link in self.links), _START_S)
        for _, version in answers:
            if version != __version__:
                hint = f"Install loadgen {__version__} on every node."
                raise Inconclusive(f"A worker runs loadgen {version}.", hint, reason=_REASON)

    async def prepare(self, link: WorkerLink, job: Job, source: Source, trial: Trial, reuse: bool) -> None:
        """Give a worker its share of a trial, in terms of its own clock and its own files."""
        clock = await _read_clock(link)
        self.offsets[link] = clock.offset
        self.round_trip = max(self.round_trip, clock.round_trip)
        job = replace(job, origin=job.origin + clock.offset)
        if isinstance(source, DataSource) and source.file.path:
            path = await self._copy(link, str(source.file.path))
            file = dataclasses.replace(source.file, path=Path(path))
            source = dataclasses.replace(source, file=file)
        if job.target.cacert:
            cacert = await self._copy(link, job.target.cacert)
            job = replace(job, target=replace(job.target, cacert=cacert))
        await link.call("prepare", job, source, trial, reuse)

    async def _copy(self, link: WorkerLink, path: str) -> str:
        """Return where the worker finds this file. A remote worker is sent a copy, once."""
        if link.remote and (link, path) not in self._copies:
            name = str(len(self._copies)) + Path(path).suffix
            with open(path, "rb") as file:
                while chunk := file.read(_COPY_CHUNK):
                    self._copies[link, path] = await link.call("append_file", name, chunk)
        return self._copies.get((link, path), path)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*(link.close() for link in self.links))
        self._cleanup.close()


class DistributedTrial:
    """Sends one trial through the pool's workers. It has the same methods as an `Engine`."""

    def __init__(
        self, pool: WorkerPool, job: Job, source: Source, trial: Trial, emit: Callable[[LoadEvent], None], reuse: bool
    ) -> None:
        self._pool = pool
        self._job = job
        self._source = source
        self._trial = trial
        self._emit = emit
        self._reuse = reuse
        self._order = Order.GO_ON
        self._preparing = anyio.CancelScope()
        self._held: list[TimedEvent] = []

    def stop(self) -> None:
        if self._order is Order.GO_ON:
            self._order = Order.STOP

    def abort(self) -> None:
        self._order = Order.ABORT
        self._preparing.cancel()

    async def run(self) -> None:
        width = self._trial.concurrency or self._trial.max_in_flight
        links = self._pool.links[:width]  # any more would have no share
        with self._preparing:
            await self._prepare(links)
        if self._preparing.cancel_called:
            return
        notice_s = _NOTICE_S + _NOTICE_ROUND_TRIPS * self._pool.round_trip
        at_s = monotonic() - self._job.origin + notice_s
        await _from_all(link.call("go", at_s) for link in links)
        try:
            await self._follow(links)
        finally:
            self._emit_up_to(math.inf)

    async def _prepare(self, links: list[WorkerLink]) -> None:
        calls = []
        for part, link in enumerate(links):
            share = replace(self._trial, part=part, parts=len(links))
            calls.append(self._pool.prepare(link, self._job, self._source, share, self._reuse))
        await _from_all(calls, _PREPARE_S)

    async def _follow(self, links: list[WorkerLink]) -> None:
        polls_after_abort = 0
        while links and polls_after_abort < _POLLS_AFTER_ABORT:
            await anyio.sleep(_POLL_S)
            if self._order is Order.ABORT:
                polls_after_abort += 1
            links = await self._poll(links)

    async def _poll(self, links: list[WorkerLink]) -> list[WorkerLink]:
        """Emit the events that no worker can still precede. Return the workers that are not done."""
        polls: list[Poll] = await _from_all(link.call("poll", self._order) for link in links)
        busy = []
        complete_to_s = math.inf
        for link, poll in zip(links, polls, strict=True):
            self._held += poll.events
            if poll.complete_to_s is not None:
                busy.append(link)
                complete_to_s = min(complete_to_s, poll.complete_to_s)
        self._held.sort(key=attrgetter("at_s"))
        self._emit_up_to(complete_to_s)
        return busy

    def _emit_up_to(self, at_s: float) -> None:
        ready = [stamped.event for stamped in self._held if stamped.at_s <= at_s]
        del self._held[: len(ready)]
        for event in ready:
            self._emit(event)


def _worker_lost(why: str) -> Inconclusive:
    hint = "This says nothing about the server. Check that the workers have memory, a CPU each, and loadgen."
    return Inconclusive(f"A worker was lost: {why}", hint, reason=_REASON)
