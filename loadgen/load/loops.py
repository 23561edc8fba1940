"""Keep N requests in flight: each of N users sends its next as soon as its last has ended."""

import asyncio
import math
import random
from collections import deque
from collections.abc import Callable, Iterator
from itertools import accumulate, count, islice
from time import monotonic

from anyio.abc import TaskGroup

from loadgen.load.supply import Clock, Converse, Supply, Ticket
from loadgen.model.answers import LoadEvent
from loadgen.model.request import Request, Skipped
from loadgen.model.trial import ThinkTime, Trial

# When the requests of an open loop are due.


# The gaps are gamma-distributed. A shape of 1 is a Poisson process; 1/9 makes them vary three times as much.
_SHAPES = {"poisson": 1.0, "bursty": 1 / 9}


def arrival_times(pattern: str, rate: float, seed: str) -> Iterator[float]:
    """Seconds from the start, without end. The first is 0."""
    if pattern == "constant":
        return (n / rate for n in count())
    rng = random.Random(seed)
    shape = _SHAPES[pattern]
    scale = 1 / (rate * shape)
    gaps = (rng.gammavariate(shape, scale) for _ in count())
    return accumulate(gaps, initial=0.0)


# Keep N requests in flight: each of N users sends its next as soon as its last has ended.


# A large burst's first tokens arrive before its last request leaves, so it stops this often to read them.
_SENDS_PER_PASS = 64
_TOKENS_PER_SEND = 2000  # writing this much of a prompt takes about as long as one more send


class ClosedLoop:
    def __init__(self, level: int, supply: Supply, clock: Clock, converse: Converse, tasks: TaskGroup) -> None:
        self._level = level
        self._supply = supply
        self._clock = clock
        self._converse = converse
        self._tasks = tasks
        self._burst: list[Ticket] = []

    async def prepare(self) -> list[Ticket]:
        """Start the users, each with its first request held back."""
        while len(self._burst) < self._level:
            request = await self._supply.take()
            if request is None:
                break
            ticket = Ticket(request)
            self._burst.append(ticket)
            self._tasks.start_soon(self._user, request, ticket)
            await asyncio.sleep(0)
        return self._burst

    async def run(self) -> None:
        """Release the burst. From then on the users keep their own pace."""
        sends = 0.0
        for ticket in self._burst:
            ticket.released.set()
            sends += 1 + ticket.tokens / _TOKENS_PER_SEND
            if sends >= _SENDS_PER_PASS:
                await asyncio.sleep(0)
                sends = 0.0
        self._burst = []

    async def _user(self, request: Request | None, ticket: Ticket | None) -> None:
        while request is not None:
            back_off_s = await self._converse(request, ticket)
            if back_off_s and self._supply.has_more:
                await self._clock.pause(back_off_s)
            ticket = None
            request = await self._supply.take()


# Send each request when it is due, however slowly the server answers: at a rate, or at its recorded time.


_LEAD_S = 0.25  # a request is built and connected this long before it is due
_BEHIND_S = _LEAD_S / 2  # with no more of its lead left than this, building has fallen behind
_CATCH_UP_BATCH = 7  # requests built in one pass of the loop while behind; more would hold up reads
_SPARE_TICKETS = 64  # beyond twice the cap, so that a small cap still leaves room for a burst
_NOTHING_DUE = -1.0  # a horizon before every request

_PREPARE_EVERY_S = 0.02  # a small part of the lead
_EMPTY_QUEUE_S = 0.005  # how soon a request that was built late is noticed
_SHORTEST_SLEEP_S = 0.001  # the loop's timers are no finer
_DUE_WITHIN_S = _SHORTEST_SLEEP_S / 2  # sending now is then nearer the mark than sleeping
_LONGEST_SLEEP_S = 0.1  # so that a stop is noticed during a long gap


class Schedule:
    """One task builds requests ahead of their time into a queue, and another releases them.

    Both start afresh for each wave, so nothing of a later wave is connected before the one before it has ended.
    """

    def __init__(
        self,
        trial: Trial,
        seed: int,
        supply: Supply,
        clock: Clock,
        converse: Converse,
        tasks: TaskGroup,
        emit: Callable[[LoadEvent], None],
    ) -> None:
        self._supply = supply
        self._clock = clock
        self._converse = converse
        self._tasks = tasks
        self._emit = emit
        self._times = _own_arrivals(trial, seed)
        self._duration = trial.duration or math.inf
        self._cap = trial.share(trial.max_in_flight)
        self._queue: deque[Ticket] = deque()
        self._queue_limit = 2 * self._cap + _SPARE_TICKETS  # each ticket holds a connection
        self._in_flight: set[Ticket] = set()
        self._upcoming: Request | None = None  # the first that is not in the queue yet
        self._built = 0  # a worker's indexes go up in strides, so they cannot serve as a count
        self._preparing = True
        self._held_back = False
        self._wave_s: float | None = 0.0  # seconds into the trial at which this wave began. None until it has.
        self._built_before_wave = 0
        self._unfinished = 0

    async def prepare(self) -> list[Ticket]:
        """Build the requests that are due at the very start."""
        self._upcoming = await self._next_request()
        await self._fill_queue()
        return list(self._queue)

    async def run(self) -> None:
        await self._run_wave()
        while await self._open_wave():
            await self._run_wave()

    async def _open_wave(self) -> bool:
        """Wait for all that was sent, and connect the next wave's opening burst. False if there is none to send."""
        if self._upcoming is None:
            return False
        while self._unfinished and not self._clock.stopping:
            await asyncio.sleep(_SHORTEST_SLEEP_S)
        if self._clock.stopping or self._elapsed() + self._upcoming.at >= self._duration:
            return False
        self._wave_s = None
        self._built_before_wave = self._built
        await self._fill_queue()
        for ticket in self._queue:
            await ticket.ready.wait()
        self._wave_s = self._elapsed()
        return True

    def _elapsed(self) -> float:
        return monotonic() - self._clock.start

    def _due(self, at: float) -> float:
        """A time in this wave, on the monotonic clock."""
        return self._clock.start + (self._wave_s or 0.0) + at

    def _next_in_wave(self) -> Request | None:
        request = self._upcoming
        if request is not None and request.waits and self._built > self._built_before_wave:
            return None
        return request

    async def _run_wave(self) -> None:
        self._preparing = True
        self._tasks.start_soon(self._keep_preparing)
        while (self._preparing or self._queue) and not self._clock.stopping:
            if not self._queue:
                await asyncio.sleep(_EMPTY_QUEUE_S)
                continue
            wait = self._due(self._queue[0].at) - monotonic()
            if wait > _DUE_WITHIN_S:
                await asyncio.sleep(min(max(wait, _SHORTEST_SLEEP_S), _LONGEST_SLEEP_S))
            else:
                await self._release(self._queue.popleft())

    async def _next_request(self) -> Request | None:
        request = await self._supply.take()
        if request is None:
            return None
        if self._times is not None:
            request.at = next(self._times)
            request.waits = False
        if (self._wave_s or 0.0) + request.at < self._duration:
            return request
        return None

    def _horizon(self) -> float:
        """Requests due up to this many seconds into the wave should be built by now."""
        if not self._clock.started or self._wave_s is None:
            return _LEAD_S
        if self._held_back:
            return _NOTHING_DUE
        return monotonic() - self._due(0) + _LEAD_S

    async def _keep_preparing(self) -> None:
        while True:
            await self._fill_queue()
            if self._next_in_wave() is None:
                break
            await self._clock.pause(_PREPARE_EVERY_S)
            if self._clock.stopping:
                break
        self._preparing = False

    async def _fill_queue(self) -> None:
        """Building one request in each pass of the loop holds up reads the least, but cannot catch up."""
        while (request := self._next_in_wave()) is not None and len(self._queue) < self._queue_limit:
            horizon = self._horizon()
            if request.at > horizon:
                return
            ticket = Ticket(request)
            self._queue.append(ticket)
            self._tasks.start_soon(self._send, request, ticket)
            self._built += 1
            self._unfinished += 1
            in_good_time = request.at > horizon - _BEHIND_S
            if in_good_time or self._built % _CATCH_UP_BATCH == 0:
                await asyncio.sleep(0)
            self._upcoming = await self._next_request()

    async def _send(self, request: Request, ticket: Ticket) -> None:
        try:
            await self._converse(request, ticket)
        finally:
            self._in_flight.discard(ticket)
            self._unfinished -= 1

    async def _release(self, ticket: Ticket) -> None:
        if ticket.ceiling:
            await self._wait_for_room(ticket.ceiling, ticket.at)
        while ticket.exchange is None:
            if ticket.ended:  # it could not connect
                return
            await asyncio.sleep(0)  # running late: its task has not begun
        if len(self._in_flight) >= self._cap:
            self._emit(Skipped("cap"))
            ticket.exchange.hang_up()
            return
        self._in_flight.add(ticket)
        ticket.exchange.intended = self._due(ticket.at)
        ticket.released.set()

    async def _wait_for_room(self, ceiling: int, at: float) -> None:
        """A replayed closed loop must not overlap more than the original did, so its clock waits."""
        while len(self._in_flight) >= ceiling and not self._clock.stopping:
            self._held_back = True
            await asyncio.sleep(_SHORTEST_SLEEP_S)
            self._clock.start += max(0.0, monotonic() - self._due(at))
        self._held_back = False


def _own_arrivals(trial: Trial, seed: int) -> Iterator[float] | None:
    """This worker's share of one schedule that every worker draws alike. None if the requests bring their times."""
    if not trial.rate:
        return None
    times = arrival_times(trial.arrivals, trial.rate, f"{seed} {trial.first_index}")
    return islice(times, trial.part, None, trial.parts)


# A closed loop of people: each of N users pauses between its requests, so few of them are in flight at once.


class ThinkingLoop:
    """A user takes its request after the pause. Taken before, the last ones would straggle and thin the load."""

    def __init__(
        self,
        trial: Trial,
        think: ThinkTime,
        seed: int,
        supply: Supply,
        clock: Clock,
        converse: Converse,
        tasks: TaskGroup,
    ) -> None:
        self._trial = trial
        self._think = think
        self._seed = seed
        self._supply = supply
        self._clock = clock
        self._converse = converse
        self._tasks = tasks

    async def prepare(self) -> list[Ticket]:
        """There is no opening burst to hold back."""
        return []

    async def run(self) -> None:
        users = self._trial.concurrency or 1
        for user in range(self._trial.part, users, self._trial.parts):
            due = self._clock.start + self._think.arrival(self._seed, user, users)
            await self._supply.wait_for_request(due - monotonic())
            if self._clock.stopping or not self._supply.has_more:
                return
            self._tasks.start_soon(self._user)

    async def _user(self) -> None:
        while (request := await self._supply.take()) is not None:
            back_off_s = await self._converse(request, None)
            think_s = self._think.pause(self._seed, request.index, turn=0)
            await self._supply.wait_for_request(max(back_off_s, think_s))
