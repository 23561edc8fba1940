"""One trial across several workers, merged into the event stream that one process would have made."""

import asyncio
import dataclasses
import math
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from operator import attrgetter
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import anyio
from msgspec.structs import replace

from loadgen.load.links import ChildLink, Link, ray_links
from loadgen.load.wire import Order, Poll, Stamped
from loadgen.model.job import Job
from loadgen.model.request import Source
from loadgen.model.traffic import LoadEvent
from loadgen.model.trial import Trial
from loadgen.report.words import workers as words
from loadgen.version import __version__
from loadgen.workload.data.source import DataSource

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


async def _from_all(calls: Iterable[Awaitable[Any]], timeout: float = _ANSWER_S) -> list[Any]:
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        with anyio.fail_after(timeout):
            return await asyncio.gather(*tasks)
    except TimeoutError:
        raise words.no_answer(timeout) from None
    except Exception as error:
        raise words.call_failed(error) from None
    finally:
        for task in tasks:
            task.cancel()


class _ClockReading(NamedTuple):
    round_trip: float
    offset: float


async def _read_clock(link: Link) -> _ClockReading:
    """The quickest of a few round trips bounds the error best. Children share our clock."""
    if not link.remote:
        return _ClockReading(round_trip=0.0, offset=0.0)
    readings = []
    for _ in range(_CLOCK_READINGS):
        sent = monotonic()
        theirs, _version = await link.call("clock")
        round_trip = monotonic() - sent
        readings.append(_ClockReading(round_trip, offset=theirs - sent - round_trip / 2))
    return min(readings)


class Crew:
    """The workers of one run."""

    def __init__(self) -> None:
        self.links: list[Link] = []
        self.offsets: dict[Link, float] = {}  # its clock, less ours
        self.round_trip = 0.0  # to the farthest
        self._copies: dict[tuple[Link, str], str] = {}
        self._cleanup = ExitStack()

    async def hire(self, count: int | None, ray: str | None) -> None:
        """So many in all."""
        if ray:
            self.links = await anyio.to_thread.run_sync(ray_links, ray, count, self._cleanup, abandon_on_cancel=True)
        else:
            self.links += [ChildLink() for _ in range(len(self.links), count or 1)]
        answers = await _from_all((link.call("clock") for link in self.links), _START_S)
        for _, version in answers:
            if version != __version__:
                raise words.other_version(version)

    async def prepare(self, link: Link, job: Job, source: Source, trial: Trial, reuse: bool) -> None:
        """Hand a worker its share, in terms of its own clock and its own files."""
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

    async def _copy(self, link: Link, path: str) -> str:
        """Where the worker finds this file. A remote one is sent it once."""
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


class Shift:
    """A crew's run of one trial. It is driven as an `Engine` is."""

    def __init__(
        self, crew: Crew, job: Job, source: Source, trial: Trial, emit: Callable[[LoadEvent], None], reuse: bool
    ) -> None:
        self._crew = crew
        self._job = job
        self._source = source
        self._trial = trial
        self._emit = emit
        self._reuse = reuse
        self._order = Order.GO_ON
        self._preparing = anyio.CancelScope()
        self._held: list[Stamped] = []

    def stop(self) -> None:
        if self._order is Order.GO_ON:
            self._order = Order.STOP

    def abort(self) -> None:
        self._order = Order.ABORT
        self._preparing.cancel()

    async def run(self) -> None:
        width = self._trial.concurrency or self._trial.max_in_flight
        links = self._crew.links[:width]  # any more would have no share
        with self._preparing:
            await self._prepare(links)
        if self._preparing.cancel_called:
            return
        notice_s = _NOTICE_S + _NOTICE_ROUND_TRIPS * self._crew.round_trip
        at_s = monotonic() - self._job.origin + notice_s
        await _from_all(link.call("go", at_s) for link in links)
        try:
            await self._follow(links)
        finally:
            self._emit_up_to(math.inf)

    async def _prepare(self, links: list[Link]) -> None:
        calls = []
        for part, link in enumerate(links):
            share = replace(self._trial, part=part, parts=len(links))
            calls.append(self._crew.prepare(link, self._job, self._source, share, self._reuse))
        await _from_all(calls, _PREPARE_S)

    async def _follow(self, links: list[Link]) -> None:
        polls_after_abort = 0
        while links and polls_after_abort < _POLLS_AFTER_ABORT:
            await anyio.sleep(_POLL_S)
            if self._order is Order.ABORT:
                polls_after_abort += 1
            links = await self._poll(links)

    async def _poll(self, links: list[Link]) -> list[Link]:
        """Emit the events that no worker can still precede. Gives the workers that are not done."""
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
