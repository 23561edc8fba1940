"""One trial across several workers, merged into the event stream that one process would have made."""

import asyncio
import dataclasses
import math
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from operator import itemgetter
from pathlib import Path
from time import monotonic
from typing import Any

import anyio
from msgspec.structs import replace

from loadgen.errors import Inconclusive
from loadgen.load.links import ChildLink, Link, ray_links
from loadgen.load.worker import Stamped
from loadgen.model import Job, LoadEvent, Source, Trial
from loadgen.text import one_line
from loadgen.version import __version__
from loadgen.workload.data.source import DataSource

_POLL_S = 0.04
_ANSWER_S = 5.0
_START_S = 120.0


async def _from_all(calls: Iterable[Awaitable[Any]], timeout: float = _ANSWER_S) -> list[Any]:
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        with anyio.fail_after(timeout):
            return await asyncio.gather(*tasks)
    except Exception as error:
        why = f"no answer in {timeout:g}s" if isinstance(error, TimeoutError) else one_line(str(error))
        hint = "This says nothing about the server. Check that the workers have memory, a CPU each, and loadgen."
        raise Inconclusive(f"A worker was lost: {why}", hint, reason="worker_lost") from None
    finally:
        for task in tasks:
            task.cancel()


class Crew:
    def __init__(self) -> None:
        self.links: list[Link] = []
        self.offsets: dict[Link, float] = {}  # its clock, less ours
        self.round_trip = 0.0
        self._copies: dict[tuple[Link, str], str] = {}
        self._cleanup = ExitStack()

    async def hire(self, count: int | None, ray: str | None) -> None:
        if ray:
            self.links = await anyio.to_thread.run_sync(ray_links, ray, count, self._cleanup, abandon_on_cancel=True)
        else:
            self.links = [ChildLink() for _ in range(count or 1)]
        for _, version in await _from_all((link.call("clock") for link in self.links), _START_S):
            if version != __version__:
                hint = f"Install loadgen {__version__} on every node."
                raise Inconclusive(f"A worker runs loadgen {version}.", hint, reason="worker_lost")

    async def _set_clock(self, link: Link) -> None:
        """The quickest of a few round trips bounds the error best. Children share our clock."""
        readings = []
        for _ in range(5 if link.remote else 0):
            sent = monotonic()
            theirs, _ = await link.call("clock")
            readings.append((trip := monotonic() - sent, theirs - sent - trip / 2))
        trip, self.offsets[link] = min(readings, default=(0.0, 0.0))
        self.round_trip = max(self.round_trip, trip)

    async def _copy(self, link: Link, path: str) -> str:
        if link.remote and (link, path) not in self._copies:
            name = str(len(self._copies)) + Path(path).suffix
            with open(path, "rb") as file:
                while chunk := file.read(8 << 20):
                    self._copies[link, path] = await link.call("append_file", name, chunk)
        return self._copies.get((link, path), path)

    async def prepare(self, link: Link, job: Job, source: Source, trial: Trial, reuse: bool) -> None:
        await self._set_clock(link)
        if isinstance(source, DataSource):
            path = Path(await self._copy(link, str(source.file.path)))
            source = dataclasses.replace(source, file=dataclasses.replace(source.file, path=path))
        target = replace(job.target, cacert=job.target.cacert and await self._copy(link, job.target.cacert))
        job = replace(job, target=target, origin=job.origin + self.offsets[link])
        await link.call("prepare", job, source, trial, reuse)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*(link.close() for link in self.links))
        self._cleanup.close()


class Shift:
    """A crew's run of one trial. It is driven as an `Engine` is."""

    def __init__(
        self, crew: Crew, job: Job, source: Source, trial: Trial, emit: Callable[[LoadEvent], None], reuse: bool
    ) -> None:
        self._crew, self._job, self._source, self._trial, self._emit = crew, job, source, trial, emit
        self._reuse = reuse
        self._order: str | None = None
        self._preparing = anyio.CancelScope()

    def stop(self) -> None:
        self._order = self._order or "stop"

    def abort(self) -> None:
        self._order = "abort"
        self._preparing.cancel()

    async def run(self) -> None:
        crew, job, trial = self._crew, self._job, self._trial
        links = crew.links[: trial.concurrency or trial.max_in_flight]
        shares = [replace(trial, part=part, parts=len(links)) for part in range(len(links))]
        with self._preparing:
            calls = (
                crew.prepare(link, job, self._source, s, self._reuse) for link, s in zip(links, shares, strict=True)
            )
            await _from_all(calls, 1800)
        if self._preparing.cancel_called:
            return
        at_s = monotonic() - job.origin + 0.03 + 3 * crew.round_trip
        await _from_all(link.call("go", at_s) for link in links)
        held: list[Stamped] = []
        aborted_polls = 0
        try:
            while links and aborted_polls < 50:
                await anyio.sleep(_POLL_S)
                aborted_polls += self._order == "abort"
                answers = await _from_all(link.call("poll", self._order) for link in links)
                held = sorted([*held, *(event for events, _ in answers for event in events)], key=itemgetter(0))
                links = [link for link, (_, until) in zip(links, answers, strict=True) if until is not None]
                complete = min((until for _, until in answers if until is not None), default=math.inf)
                ready = [event for stamp, event in held if stamp <= complete]
                held = held[len(ready) :]
                for event in ready:
                    self._emit(event)
        finally:
            for _, event in held:
                self._emit(event)
