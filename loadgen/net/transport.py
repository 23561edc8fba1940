"""An httpx transport over httptools, built for thousands of token streams."""

import asyncio
import errno
import socket
import ssl
from collections import deque
from time import monotonic

import httpx

from loadgen.net.connection import Connection, Listener
from loadgen.net.slow import SlowReader, narrow_socket

IDLE_LIMIT_S = 2.0  # servers close idle connections at 5 s
CONNECT_TIMEOUT_S = 30.0  # outlasts several lost SYNs at a full listen backlog
NO_BODY = httpx.ByteStream(b"")
_WAKES_PER_PASS = 4  # each woken task builds and sends a request before the next read
_DIALS_AT_ONCE = 128  # more would overflow a listen backlog
_CROSSING_S = 0.5  # on top of the network's delay, a close this soon may have crossed the request
_LONGEST_ROUND_TRIP_S = 1.0  # a slower connect measures a backlog, not the network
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
        self._dialling = asyncio.Semaphore(_DIALS_AT_ONCE)
        self._peer: str | None = None  # the address that last worked, which saves a look-up
        self._round_trip_s = 0.0

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        listener: Listener = request.extensions["listener"]
        body: bytes | None = request.extensions["body"]
        head = self._head(request, body)
        slow = listener if isinstance(listener, SlowReader) else None  # it gets a connection of its own
        connection = None if slow else self._take_idle()
        if connection is None:
            connection = await self._connect(request.url, slow)
        resent = False
        try:
            await listener.ready()
            while True:
                if connection.closed:
                    connection = await self._connect(request.url, slow)
                start = monotonic()
                reused = _may_be_stale(connection, start)
                listener.on_sent(start, reused, resent)
                await self._exchange(connection, head, body, listener)
                if connection.error is None:
                    break
                if resent or not reused or not self._closed_at_once(connection, start):
                    raise connection.error
                # The server had already closed it. One that does so once will do so again.
                resent = True
                self.reuse = False
        except BaseException as error:
            connection.close()
            if resent:
                _raise_if_died(connection, error)
            raise
        if self.reuse and not slow:
            self._idle.append(connection)
        else:
            connection.close()
        return httpx.Response(connection.status, stream=NO_BODY)

    def _head(self, request: httpx.Request, body: bytes | None) -> bytes:
        length = b""
        if body is not None:
            length = b"Content-Length: %d\r\n" % len(body)
        return b"%s %s HTTP/1.1\r\n%s%s\r\n" % (request.method.encode(), request.url.raw_path, self._headers, length)

    def _closed_at_once(self, connection: Connection, sent_at: float) -> bool:
        """A server that dropped an idle connection never saw the request, and is not to blame for it."""
        if connection.answered:
            return False
        return connection.at - sent_at < _CROSSING_S + 2 * self._round_trip_s

    async def _exchange(self, connection: Connection, head: bytes, body: bytes | None, listener: Listener) -> None:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()

        def done() -> None:
            if not self._finished:
                loop.call_soon(self._wake_some)
            self._finished.append(future)

        if connection.closed:
            connection.error = httpx.ReadError("the connection closed before any answer")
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

    def _take_idle(self) -> Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if self.reuse and not connection.closed and monotonic() - connection.idle_since < IDLE_LIMIT_S:
                return connection
            connection.close()
        return None

    async def _connect(self, url: httpx.URL, slow: SlowReader | None) -> Connection:
        default_port = 443 if self._tls else 80
        try:
            async with self._dialling, asyncio.timeout(CONNECT_TIMEOUT_S):
                start = monotonic()
                connection = await self._dial(url.raw_host.decode(), url.port or default_port, narrow=bool(slow))
                self._round_trip_s = min(monotonic() - start, _LONGEST_ROUND_TRIP_S)
                if slow:
                    slow.connection = connection
                return connection
        except OSError as error:
            self._peer = None
            if error.errno in _OWN_TROUBLE:
                raise ClientLimit(f"loadgen could not open a connection: {error.strerror}") from None
            if isinstance(error, TimeoutError):
                raise httpx.ConnectError("could not connect: timed out") from error
            why = error.strerror or "closed at once"
            raise httpx.ConnectError(f"could not connect: {why}") from error

    async def _dial(self, host: str, port: int, narrow: bool) -> Connection:
        loop = asyncio.get_running_loop()
        tls_name = host if self._tls else None
        errors: list[OSError] = []
        for peer in await self._addresses(host, port):
            try:
                if narrow:
                    sock = await narrow_socket(peer, port)
                    opening = loop.create_connection(Connection, sock=sock, ssl=self._tls, server_hostname=tls_name)
                else:
                    opening = loop.create_connection(Connection, peer, port, ssl=self._tls, server_hostname=tls_name)
                _, connection = await opening
            except OSError as error:
                errors.append(error)
            else:
                self._peer = peer
                return connection
        raise _most_telling(errors)

    async def _addresses(self, host: str, port: int) -> list[str]:
        if self._peer:
            return [self._peer]
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        return [str(address[0]) for *_, address in found]

    def close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()


def _may_be_stale(connection: Connection, now: float) -> bool:
    """One that was opened ahead of time and has waited long is as exposed as one that was used before."""
    return connection.used or now - connection.idle_since > IDLE_LIMIT_S


def _raise_if_died(connection: Connection, resend_error: BaseException) -> None:
    """If a resend cannot connect, the connection had not gone stale: the server died under the first send."""
    if isinstance(resend_error, httpx.ConnectError) and connection.error is not None:
        raise connection.error from None


def _most_telling(errors: list[OSError]) -> OSError:
    """A host with IPv6 switched off fails on ::1 with EADDRNOTAVAIL, which would hide the real answer."""
    for error in errors:
        if isinstance(error, ssl.SSLError):
            return error
    for error in errors:
        if error.errno not in _OWN_TROUBLE:
            return error
    return errors[0]
