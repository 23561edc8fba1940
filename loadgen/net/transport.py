"""An httpx transport over httptools, built for thousands of token streams."""

import asyncio
import ssl
from collections import deque
from functools import partial

import httpx

from loadgen.net.connection import Connection, Listener
from loadgen.net.pool import ClientLimit, Pool

__all__ = ["NO_BODY", "ClientLimit", "Transport"]

NO_BODY = httpx.ByteStream(b"")
_WAKES_PER_PASS = 4  # each woken task builds and sends a request before the next read


class Transport(Pool[Connection], httpx.AsyncBaseTransport):
    """Serves one origin. It sends a request's `body` extension, and the response goes to its `listener`."""

    def __init__(self, tls: ssl.SSLContext | None, headers: httpx.Headers) -> None:
        super().__init__(tls, Connection)
        self._headers = b"".join(b"%s: %s\r\n" % pair for pair in headers.raw)
        self._finished: deque[asyncio.Future[None]] = deque()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        listener: Listener = request.extensions["listener"]
        body: bytes | None = request.extensions["body"]
        exchange = partial(self._exchange, self._head(request, body), body, listener)
        connection = await self.carry(request.url, listener, exchange)
        return httpx.Response(connection.status, stream=NO_BODY)

    def _head(self, request: httpx.Request, body: bytes | None) -> bytes:
        length = b""
        if body is not None:
            length = b"Content-Length: %d\r\n" % len(body)
        return b"%s %s HTTP/1.1\r\n%s%s\r\n" % (request.method.encode(), request.url.raw_path, self._headers, length)

    async def _exchange(self, head: bytes, body: bytes | None, listener: Listener, connection: Connection) -> None:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()

        def done() -> None:
            if not self._finished:
                loop.call_soon(self._wake_some)
            self._finished.append(future)

        if connection.closed:
            connection.error = connection.error or httpx.ReadError("the connection closed before any answer")
            return
        connection.send(head, body or b"", listener, done)
        await future

    def _wake_some(self) -> None:
        """Reads come before sends: when many answers end together, wake their tasks a few at a time."""
        for _ in range(min(_WAKES_PER_PASS, len(self._finished))):
            future = self._finished.popleft()
            if not future.done():
                future.set_result(None)
        if self._finished:
            asyncio.get_running_loop().call_soon(self._wake_some)
