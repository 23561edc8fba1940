"""The hold on a request between being built and being sent."""

import asyncio
from collections.abc import Awaitable, Callable

from loadgen.load.exchange import Exchange
from loadgen.model.request import Request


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
