"""Keep N requests in flight: each of N users sends its next as soon as its last has ended."""

import asyncio

from anyio.abc import TaskGroup

from loadgen.load.clock import Clock
from loadgen.load.supply import Supply
from loadgen.load.ticket import Converse, Ticket
from loadgen.model.request import Request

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
