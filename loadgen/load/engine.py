"""Send one trial: keep N requests in flight, or follow a schedule."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from itertools import islice
from time import monotonic, process_time

import anyio
from anyio.abc import TaskGroup

from loadgen.load.arrivals import arrival_times
from loadgen.load.exchange import Exchange, Sender
from loadgen.load.machine import collect_garbage, manual_collection, raise_descriptor_limit
from loadgen.load.read_ahead import ReadAhead
from loadgen.model import BROKEN, SILENT, Job, LoadEvent, Pulse, Record, Request, Skipped, Source, Trial
from loadgen.net.client import Http
from loadgen.protocols.encode import encode, hang_up_delay
from loadgen.workload.conversation import Conversation

_LEAD_S = 0.25  # a scheduled request is built and connected this long before it is due
_TICK_S = 0.02
_SENDS_PER_PASS = 64
_PAUSE_S = 0.1  # after a refusal that names no wait, so that a dead server is not hammered


class _Ticket:
    """Holds a request that is ready to go until it is released."""

    def __init__(self, request: Request) -> None:
        self.at, self.tokens = request.at, request.input_tokens
        self.ready = asyncio.Event()
        self.released = asyncio.Event()
        self.counted = self.ended = False
        self.exchange: Exchange | None = None

    async def wait(self) -> None:
        self.ready.set()
        await self.released.wait()


class Engine:
    """It is told when to stop, and judges nothing."""

    def __init__(self, job: Job, http: Http, source: Source, trial: Trial, emit: Callable[[LoadEvent], None]) -> None:
        self._job, self._trial, self._emit = job, trial, emit
        self._sender = Sender(job, http, emit, trial.number)
        self._source = ReadAhead(source.requests(trial.first_index, trial.part, trial.parts), job.dialect)
        self._left = math.inf if trial.requests is None else trial.share(trial.requests)
        self._width = trial.share(trial.concurrency or trial.max_in_flight)
        self._stopping = asyncio.Event()
        self._start = math.inf
        self._in_flight = 0
        self._held_back = self._saw_silence = self._drained = False

    def stop(self) -> None:
        """Send no more, and let what is in flight finish."""
        self._stopping.set()
        for exchange in self._sender.open:
            if not exchange.sent:
                exchange.hang_up()

    def abort(self) -> None:
        self.stop()
        for exchange in self._sender.open:
            exchange.hang_up()

    async def run(self, start: Callable[[], Awaitable[float]] | None = None) -> None:
        """`start` is awaited once the opening burst is built and connected, and gives the time zero."""
        raise_descriptor_limit(self._width)

        async def begin(burst: list[_Ticket]) -> None:
            for ticket in burst:
                await ticket.ready.wait()
            self._start = await start() if start else monotonic()
            monitor.start_soon(self._monitor)

        try:
            with manual_collection():
                async with anyio.create_task_group() as monitor:
                    async with anyio.create_task_group() as users:
                        await (self._closed_loop if self._trial.concurrency else self._schedule)(users, begin)
                    monitor.cancel_scope.cancel()
        finally:
            self._sender.http.close_idle()

    async def _take(self) -> Request | None:
        while self._left > 0 and not self._stopping.is_set():
            item = self._source.take()
            if not isinstance(item, Skipped):
                self._left, self._drained = self._left - bool(item), not item
                return item
            self._emit(item)
            await asyncio.sleep(0)
        return None

    async def _closed_loop(self, users: TaskGroup, begin: Callable[[list[_Ticket]], Awaitable[None]]) -> None:
        async def user(request: Request | None, ticket: _Ticket | None) -> None:
            while request:
                await self._converse(request, ticket)
                request, ticket = await self._take(), None

        burst: list[_Ticket] = []
        while len(burst) < self._width and (request := await self._take()):
            burst.append(_Ticket(request))
            users.start_soon(user, request, burst[-1])
            await asyncio.sleep(0)
        await begin(burst)
        work = 0.0
        for ticket in burst:
            ticket.released.set()
            # A large burst's first tokens arrive before its last request leaves, and must be read.
            if (work := work + 1 + ticket.tokens / 2000) >= _SENDS_PER_PASS:
                await asyncio.sleep(0)
                work = 0.0

    async def _schedule(self, users: TaskGroup, begin: Callable[[list[_Ticket]], Awaitable[None]]) -> None:
        trial, times = self._trial, self._arrivals()
        queue: deque[tuple[_Ticket, int | None]] = deque()
        upcoming: Request | None = None
        more = True

        async def prepare(until: Callable[[], float]) -> Request | None:
            """Start the requests that are due before `until`, and return the first that is not."""
            nonlocal upcoming
            while upcoming and upcoming.at <= until() and len(queue) < 2 * self._width + 64:
                queue.append((_Ticket(upcoming), upcoming.ceiling))
                users.start_soon(self._converse, upcoming, queue[-1][0])
                # One in each pass of the loop holds up reads the least, but cannot catch up.
                if upcoming.at > until() - _LEAD_S / 2 or not upcoming.index % 7:
                    await asyncio.sleep(0)
                upcoming = await following()
            return upcoming

        async def following() -> Request | None:
            request = await self._take()
            if request and times:
                request.at = next(times)
            return request if request and request.at < (trial.duration or math.inf) else None

        async def keep_preparing() -> None:
            nonlocal more
            while await prepare(lambda: -1 if self._held_back else monotonic() - self._start + _LEAD_S):
                if await self._pause(_TICK_S):
                    break
            more = False

        upcoming = await following()
        await prepare(lambda: _LEAD_S)
        await begin([ticket for ticket, _ in queue])
        users.start_soon(keep_preparing)
        while (more or queue) and not self._stopping.is_set():
            if not queue:
                await asyncio.sleep(0.005)
            elif (wait := self._start + queue[0][0].at - monotonic()) > 0.0005:
                await asyncio.sleep(min(max(wait, 0.001), 0.1))
            else:
                await self._release(*queue.popleft())

    def _arrivals(self) -> Iterator[float] | None:
        trial = self._trial
        if not trial.rate:
            return None
        times = arrival_times(trial.arrivals, trial.rate, f"{self._job.seed} {trial.first_index}")
        return islice(times, trial.part, None, trial.parts)

    async def _release(self, ticket: _Ticket, ceiling: int | None) -> None:
        # A replayed closed loop must not overlap more than the original did, so its clock waits.
        while ceiling and self._in_flight >= ceiling and not self._stopping.is_set():
            self._held_back = True
            await asyncio.sleep(0.001)
            self._start = max(self._start, monotonic() - ticket.at)
        self._held_back = False
        while not (ticket.exchange or ticket.ended):  # running late: its task has not begun
            await asyncio.sleep(0)
        if not (exchange := ticket.exchange):  # it could not connect
            return
        if self._in_flight >= self._width:
            self._emit(Skipped("cap"))
            exchange.hang_up()
            return
        self._in_flight += 1
        ticket.counted, exchange.intended = True, self._start + ticket.at
        ticket.released.set()

    async def _converse(self, request: Request, ticket: _Ticket | None) -> None:
        conversation = Conversation(request, self._job.calibration) if request.follow_ups else None
        try:
            exchange, record = await self._send(request, ticket)
            for follow_up in request.follow_ups:
                if not (conversation and record and record.outcome == "ok") or await self._pause(follow_up.delay_s):
                    break
                if not self._trial.whole_conversations:
                    if self._left <= 0:
                        break
                    self._left -= 1
                turn = conversation.next_turn(follow_up, exchange.reader.text(), record)
                exchange, record = await self._send(turn, None)
        finally:
            if ticket:
                self._in_flight -= ticket.counted
                ticket.exchange, ticket.ended = None, True
                ticket.ready.set()
        more = self._trial.concurrency and self._left > 0 and not self._drained
        if more and record and record.outcome in (*BROKEN, "throttled"):
            await self._pause(exchange.retry_after or _PAUSE_S)

    async def _send(self, request: Request, ticket: _Ticket | None) -> tuple[Exchange, Record | None]:
        request = encode(request, self._job.dialect)
        request.hang_up_s = hang_up_delay(request, self._job.calibration)
        peers = self._trial.concurrency or len(self._sender.open) + 1
        exchange = Exchange(self._sender, request, ticket.wait if ticket else None, peers)
        if self._stopping.is_set():
            return exchange, None
        if ticket:
            ticket.exchange = exchange
        record = await exchange.run()
        self._saw_silence |= record.outcome in SILENT
        return exchange, record

    async def _pause(self, seconds: float) -> bool:
        """Wait, unless told to stop. True if told."""
        if seconds > 0:
            with anyio.move_on_after(seconds):
                await self._stopping.wait()
        return self._stopping.is_set()

    async def _monitor(self) -> None:
        """Keep the trial's clock, and watch whether this process keeps up."""
        since, cpu, lag = monotonic(), process_time(), 0.0
        last, most_open = self._start, 0

        def pulse(now: float) -> None:
            self._emit(Pulse(round(lag * 1000, 1), round((process_time() - cpu) / (now - since), 2), now - since))

        try:
            while True:
                await asyncio.sleep(_TICK_S)
                now = monotonic()
                last, lag = now, max(lag, now - last - _TICK_S)
                if now - since >= 1:
                    pulse(now)
                    since, cpu, lag = now, process_time(), 0.0
                self._keep_time(now)
                collect_garbage(most_open := max(most_open, len(self._sender.open)))
                if self._trial.concurrency and not self._stopping.is_set():
                    self._source.fill(min(self._width, self._left), until=now + 0.001)
        finally:
            lag = max(lag, monotonic() - last - _TICK_S)
            pulse(monotonic() + 1e-6)

    def _keep_time(self, now: float) -> None:
        trial, sender = self._trial, self._sender
        over = now - self._start - (trial.duration or math.inf)
        if over >= 0 and trial.concurrency and not self._stopping.is_set():
            self.stop()
        if trial.grace is not None and over >= trial.grace:
            self.abort()
        # A server that has hung will not answer those still waiting for their first token either.
        if self._saw_silence and self._stopping.is_set() and now - sender.advanced_at() > self._job.timeouts.stall:
            self.abort()
