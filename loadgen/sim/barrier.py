"""Keeps a burst in flight together, however slowly its requests arrive."""

import asyncio
import select
import socket

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from loadgen.sim.asgi import Peer

# asyncio reports a connection two passes of its loop after it took it from the backlog. Between, it is in neither.
_QUIET_PASSES = 4


class Barrier:
    """Holds answers while any open connection has yet to deliver its request.

    A client that connects a whole burst before it writes has thereby told the burst's size. So the barrier needs
    no count, and a lone request passes at once. Connections must not be kept alive, because an idle one would
    look like one that is about to send.
    """

    def __init__(self, listeners: list[socket.socket], limit_s: float) -> None:
        self._listeners = listeners
        self._limit_s = limit_s
        self._awaited: set[Peer] = set()
        self._none_awaited = asyncio.Event()
        self._none_awaited.set()

    def expect(self, peer: Peer) -> None:
        self._awaited.add(peer)
        self._none_awaited.clear()

    def forget(self, peer: Peer) -> None:
        """It has delivered its request, or it has closed."""
        self._awaited.discard(peer)
        if not self._awaited:
            self._none_awaited.set()

    async def hold(self) -> None:
        try:
            async with asyncio.timeout(self._limit_s):
                while not await self._stays_quiet():
                    await self._none_awaited.wait()
        except TimeoutError:
            # Their client may be waiting for this answer before it sends. Wait for them once, not for every answer.
            self._awaited.clear()
            self._none_awaited.set()

    async def _stays_quiet(self) -> bool:
        for _ in range(_QUIET_PASSES):
            await asyncio.sleep(0)
            if self._awaited or self._has_backlog():
                return False
        return True

    def _has_backlog(self) -> bool:
        """The kernel completes connections by itself, so a client can be ahead of what the server has accepted."""
        if any(listener.fileno() < 0 for listener in self._listeners):  # shutting down
            return False
        readable, _, _ = select.select(self._listeners, [], [], 0)
        return bool(readable)


def reporting_protocol(barrier: Barrier) -> type[asyncio.Protocol]:
    """uvicorn's HTTP, which also tells the barrier of each connection. ASGI shows an application only requests."""

    class Reporting(HttpToolsProtocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            if self.client:
                barrier.expect(self.client)

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            if self.client:
                barrier.forget(self.client)

    return Reporting
