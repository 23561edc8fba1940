"""The requests that one worker may still send in a trial."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from itertools import cycle
from time import monotonic

import anyio
from msgspec.structs import replace

from loadgen.load.exchange import Exchange
from loadgen.model.answers import Canary, LoadEvent
from loadgen.model.endpoint import Dialect
from loadgen.model.request import CANARY_EVERY, Request, Skipped
from loadgen.model.trial import Trial
from loadgen.protocols.bodies import encode

# When a trial began, and whether it has been told to stop.


class Clock:
    def __init__(self) -> None:
        self.start = math.inf  # the trial's time zero, on the monotonic clock
        self.stopping = False
        self._told_to_stop = asyncio.Event()

    @property
    def started(self) -> bool:
        return self.start != math.inf

    def stop(self) -> None:
        self.stopping = True
        self._told_to_stop.set()

    async def pause(self, seconds: float) -> None:
        """Wait, unless told to stop."""
        await pause(seconds, unless=self._told_to_stop)


async def pause(seconds: float, unless: asyncio.Event) -> None:
    if seconds > 0:
        with anyio.move_on_after(seconds):
            await unless.wait()


# When a user sends a canary. It takes that user's place, so the level stays what was asked.


class Canaries:
    def __init__(self, canaries: tuple[Canary, ...], trial: Trial) -> None:
        self._requests = cycle(canary.request for canary in canaries)
        self._on = bool(canaries) and not trial.phase.recorded
        self._ended = 0
        # A level of a ramp is short, and may spoil one answer in a full batch. So each user has one there.
        self._opening = trial.share(trial.concurrency or 0) if trial.whole_conversations else 1

    def after(self, request: Request) -> Request | None:
        self._ended += 1
        if self._on and (self._ended <= self._opening or self._ended % CANARY_EVERY == 0):
            return replace(next(self._requests), index=request.index)
        return None


# Requests built in quiet moments, so that a wave of endings has less to do.


_MOST_TOKENS = 8_000_000  # about 50 MB of prompts


class ReadAhead:
    def __init__(self, items: Iterator[Request | Skipped], dialect: Dialect) -> None:
        self._items = items
        self._dialect = dialect
        self._ready: deque[Request | Skipped] = deque()
        self._tokens = 0

    def take(self) -> Request | Skipped | None:
        """None once the source has run dry."""
        if not self._ready:
            return next(self._items, None)
        item = self._ready.popleft()
        if isinstance(item, Request):
            self._tokens -= item.input_tokens
        return item

    def put_back(self, request: Request) -> None:
        self._ready.appendleft(request)
        self._tokens += request.input_tokens

    def fill(self, count: float, until: float) -> None:
        """Have up to `count` ready, working no later than `until`."""
        while len(self._ready) < count and self._tokens < _MOST_TOKENS and monotonic() < until:
            item = next(self._items, None)
            if item is None:
                return
            if isinstance(item, Request):
                self._tokens += item.input_tokens
                if not item.follow_ups:  # encoding drops the messages, which later turns need
                    item = encode(item, self._dialect)
            self._ready.append(item)


# The requests that one worker may still send in a trial.


class Supply:
    """Draws on a source until the count is reached, the source runs dry or the trial stops."""

    def __init__(self, source: ReadAhead, trial: Trial, clock: Clock, emit: Callable[[LoadEvent], None]) -> None:
        self._source = source
        self._clock = clock
        self._emit = emit
        self._whole_conversations = trial.whole_conversations
        self._drained = False
        self._no_more_requests = asyncio.Event()
        self._no_more_turns = asyncio.Event()
        self._left = math.inf
        if trial.requests is not None:
            self._left = trial.share(trial.requests)

    @property
    def has_more(self) -> bool:
        return self._left > 0 and not self._drained

    async def take(self) -> Request | None:
        """The next request, if any. Skipped rows are reported on the way, and do not count."""
        request = await self._next()
        if request is not None:
            self._count_one()
        return request

    async def _next(self) -> Request | None:
        while self._left > 0 and not self._clock.stopping:
            item = self._source.take()
            if isinstance(item, Skipped):
                self._emit(item)
                await asyncio.sleep(0)  # a long run of bad rows must not hold up reads
                continue
            self._drained = item is None
            if self._drained:
                self._no_more_requests.set()
            return item
        return None

    def claim_turn(self) -> bool:
        """Count a later turn of a conversation. False if the count leaves no room for it."""
        if self._whole_conversations:
            return True
        if self._left <= 0:
            return False
        self._count_one()
        return True

    def _count_one(self) -> None:
        self._left -= 1
        if self._left > 0:
            return
        self._no_more_requests.set()
        if not self._whole_conversations:
            self._no_more_turns.set()

    async def wait_for_request(self, seconds: float) -> None:
        """Pause, for no longer than there is a request to send afterwards."""
        upcoming = await self._next()  # only trying shows that a file has ended
        if upcoming is not None:
            self._source.put_back(upcoming)
            await pause(seconds, unless=self._no_more_requests)

    async def wait_for_turn(self, seconds: float) -> None:
        """Pause, for no longer than the count has room for a later turn."""
        await pause(seconds, unless=self._no_more_turns)

    def close(self) -> None:
        """End every pause."""
        self._no_more_requests.set()
        self._no_more_turns.set()

    def read_ahead(self, count: int, until: float) -> None:
        self._source.fill(min(count, self._left), until)


# The hold on a request between being built and being sent.


class Ticket:
    """Holds a request that is built and connected, so that it can leave at an exact moment."""

    def __init__(self, request: Request) -> None:
        self.at = request.at
        self.ceiling = request.ceiling
        self.tokens = request.input_tokens
        self.ready = asyncio.Event()
        self.released = asyncio.Event()
        self.exchange: Exchange | None = None
        self.ended = False

    async def wait(self) -> None:
        self.ready.set()
        await self.released.wait()

    def end(self) -> None:
        """A request that could not connect counts as ready too, or its burst would wait for ever."""
        self.exchange = None
        self.ended = True
        self.ready.set()


# Sends a request and its later turns. Gives the seconds to leave the server alone afterwards.
Converse = Callable[[Request, Ticket | None], Awaitable[float]]
