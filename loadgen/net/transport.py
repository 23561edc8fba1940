"""An httpx transport over httptools, built for thousands of token streams."""

import asyncio
import errno
import socket
import ssl
from collections import deque
from time import monotonic

import httpx

from loadgen.net.connection import Connection, Listener

IDLE_LIMIT_S = 2.0  # servers close idle connections at 5 s
CONNECT_TIMEOUT_S = 30.0
NO_BODY = httpx.ByteStream(b"")
_WAKES_PER_PASS = 4
_OWN_TROUBLE = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM, errno.EADDRINUSE)


class ClientLimit(httpx.TransportError):
    """This machine ran out of descriptors, ports or memory."""


class Transport(httpx.AsyncBaseTransport):
    """Serves one origin. It sends a request's `body` extension, and the response goes to its `listener`."""

    def __init__(self, tls: ssl.SSLContext | None, headers: httpx.Headers) -> None:
        self.reuse = True
        self._headers = b"".join(b"%s: %s\r\n" % pair for pair in headers.raw)
        self._tls = tls
        self._idle: list[Connection] = []
        self._finished: deque[asyncio.Future[None]] = deque()
        self._dialling = asyncio.Semaphore(128)  # more at once would overflow a listen backlog
        self._peer: str | None = None
        self._connect_s = 0.0

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        listener: Listener = request.extensions["listener"]
        body: bytes | None = request.extensions["body"]
        length = b"" if body is None else b"Content-Length: %d\r\n" % len(body)
        head = b"%s %s HTTP/1.1\r\n%s%s\r\n" % (request.method.encode(), request.url.raw_path, self._headers, length)
        connection = self._take_idle() or await self._connect(request.url)
        resent = False
        try:
            await listener.ready()
            while True:
                if connection.closed:
                    connection = await self._connect(request.url)
                start = monotonic()
                reused = connection.used or start - connection.idle_since > IDLE_LIMIT_S
                listener.on_sent(start, reused, resent)
                await self._exchange(connection, head, body or b"", listener)
                if not connection.error:
                    break
                at_once = connection.at - start < 0.5 + 2 * self._connect_s
                if resent or not reused or connection.answered or not at_once:
                    raise connection.error
                # The server had already closed it. One that does so once will do so again.
                resent, self.reuse = True, False
        except BaseException as error:
            connection.close()
            if resent and isinstance(error, httpx.ConnectError) and connection.error:
                raise connection.error from None  # it had not gone stale: the server died
            raise
        if self.reuse:
            self._idle.append(connection)
        else:
            connection.close()
        return httpx.Response(connection.status, stream=NO_BODY)

    async def _exchange(self, connection: Connection, head: bytes, body: bytes, listener: Listener) -> None:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()

        def done() -> None:
            if not self._finished:
                loop.call_soon(self._wake_some)
            self._finished.append(future)

        if connection.closed:
            connection.error = httpx.ReadError("the connection closed before any answer")
            return
        connection.send(head, body, listener, done)
        await future

    def _wake_some(self) -> None:
        """Reads come before sends: when many answers end together, wake their tasks a few at a time."""
        for _ in range(min(_WAKES_PER_PASS, len(self._finished))):
            if not (future := self._finished.popleft()).done():
                future.set_result(None)
        if self._finished:
            asyncio.get_running_loop().call_soon(self._wake_some)

    def _take_idle(self) -> Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if self.reuse and not connection.closed and monotonic() - connection.idle_since < IDLE_LIMIT_S:
                return connection
            connection.close()
        return None

    async def _connect(self, url: httpx.URL) -> Connection:
        try:
            async with self._dialling, asyncio.timeout(CONNECT_TIMEOUT_S):
                start = monotonic()
                connection = await self._dial(url.raw_host.decode(), url.port or (443 if self._tls else 80))
                self._connect_s = min(monotonic() - start, 1.0)
                return connection
        except OSError as error:
            self._peer = None
            if error.errno in _OWN_TROUBLE:
                raise ClientLimit(f"loadgen could not open a connection: {error.strerror}") from None
            why = "timed out" if isinstance(error, TimeoutError) else error.strerror or "closed at once"
            raise httpx.ConnectError(f"could not connect: {why}") from error

    async def _dial(self, host: str, port: int) -> Connection:
        loop = asyncio.get_running_loop()
        if self._peer:
            peers = [self._peer]
        else:
            peers = [str(info[4][0]) for info in await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        errors: list[OSError] = []
        for peer in peers:
            try:
                _, connection = await loop.create_connection(
                    Connection, peer, port, ssl=self._tls, server_hostname=host if self._tls else None
                )
            except OSError as error:
                errors.append(error)
            else:
                self._peer = peer
                return connection
        # A host with IPv6 switched off fails on ::1 with EADDRNOTAVAIL, which hides the real answer.
        raise min(errors, key=lambda error: (not isinstance(error, ssl.SSLError), error.errno in _OWN_TROUBLE))

    def close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()
