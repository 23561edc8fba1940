"""HTTP/1.1 over httptools, built for thousands of token streams."""

import asyncio
import socket
import ssl
from collections import deque
from functools import partial

import httpx

from loadgen.net.connection import Connection, Listener, Patience
from loadgen.net.pool import ClientLimit, Pool
from loadgen.net.stamped import IS_OFFERED, Poller, StampedSocket

__all__ = ["ClientLimit", "Transport"]

_WAKES_PER_PASS = 4  # each woken task builds and sends a request before the next read
_WAKES_IN_BATCHES = 16  # most reads can then wait


class Transport(Pool[Connection]):
    """Serves one origin."""

    def __init__(self, tls: ssl.SSLContext | None, headers: httpx.Headers) -> None:
        super().__init__(tls, Connection)
        self._headers = b"".join(b"%s: %s\r\n" % pair for pair in headers.raw)
        self.finished: deque[asyncio.Future[None]] = deque()
        self.poller = Poller()

    @property
    def has_kernel_clock(self) -> bool:
        return self.poller.has_stamped

    async def send(self, url: httpx.URL, body: bytes | None, listener: Listener, patience: Patience | None) -> None:
        await self.carry(url, listener, partial(self._exchange, self._head(url, body), body, listener, patience))

    async def _take_over(self, connected: socket.socket, host: str, narrow: bool) -> Connection:
        """The kernel's time is no use to TLS, which holds bytes back, or to a slow reader, which fills its buffer."""
        if self._tls or narrow or not IS_OFFERED:
            return await super()._take_over(connected, host, narrow)
        connection = Connection()
        connection.connection_made(StampedSocket(connected, connection, self.poller))
        return connection

    def _head(self, url: httpx.URL, body: bytes | None) -> bytes:
        if body is None:
            return b"GET %s HTTP/1.1\r\n%s\r\n" % (url.raw_path, self._headers)
        return b"POST %s HTTP/1.1\r\n%sContent-Length: %d\r\n\r\n" % (url.raw_path, self._headers, len(body))

    async def _exchange(
        self, head: bytes, body: bytes | None, listener: Listener, patience: Patience | None, connection: Connection
    ) -> None:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()

        def done() -> None:
            if not self.finished:
                loop.call_soon(self._wake_some)
            self.finished.append(future)

        if connection.closed:
            connection.error = connection.error or httpx.ReadError("the connection closed before any answer")
            return
        connection.send(head, body or b"", listener, done, patience)
        await future

    def _wake_some(self) -> None:
        """Reads come before sends: when many answers end together, wake their tasks a few at a time."""
        most = _WAKES_IN_BATCHES if self.poller.is_batching else _WAKES_PER_PASS
        for _ in range(min(most, len(self.finished))):
            future = self.finished.popleft()
            if not future.done():
                future.set_result(None)
        if self.finished:
            asyncio.get_running_loop().call_soon(self._wake_some)
