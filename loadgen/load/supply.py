"""The requests that one worker may still send in a trial."""

import asyncio
import math
from collections.abc import Callable

from loadgen.load.clock import Clock, pause
from loadgen.load.read_ahead import ReadAhead
from loadgen.model.request import Request, Skipped
from loadgen.model.traffic import LoadEvent
from loadgen.model.trial import Trial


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
