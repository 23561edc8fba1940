"""HTTP/1.1 over httptools, built for thousands of token streams."""

import asyncio
import errno
import os
import socket
import ssl
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import Generic, TypeVar

import httpx

from loadgen.net.connection import RECEIVE_BUFFER, Connection, Link, Listener, Patience, SlowReader
from loadgen.net.stamped import IS_OFFERED, Poller, StampedSocket

# Connections to one origin: opened as they are needed, kept while they are fresh, and replaced if stale.


IDLE_LIMIT_S = 2.0  # servers close idle connections at 5 s
CONNECT_TIMEOUT_S = 30.0  # outlasts several lost SYNs at a full listen backlog
_DIALS_AT_ONCE = 128  # more would overflow a listen backlog
_CROSSING_S = 0.5  # on top of the network's delay, a close this soon may have crossed the request
_LONGEST_ROUND_TRIP_S = 1.0  # a slower connect measures a backlog, not the network
_OWN_TROUBLE = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM, errno.EADDRINUSE)

L = TypeVar("L", bound=Link)


class ClientLimit(httpx.TransportError):
    """This machine ran out of descriptors, ports or memory."""


class Pool(Generic[L]):
    def __init__(self, tls: ssl.SSLContext | None, new_link: Callable[[], L]) -> None:
        self.reuse = True
        self.waited_s = 0.0  # by all exchanges together, from their last byte until this process got to them
        self._tls = tls
        self._new_link = new_link
        self._idle: list[L] = []
        self._dialling = asyncio.Semaphore(_DIALS_AT_ONCE)
        self._peer: str | None = None  # the address that last worked, which saves a look-up
        self._round_trip_s = 0.0

    @property
    def has_kernel_clock(self) -> bool:
        """Whether the kernel has told when bytes arrived."""
        return False

    async def carry(self, url: httpx.URL, listener: Listener, exchange: Callable[[L], Awaitable[None]]) -> L:
        """Run `exchange` on a connection. It sets that connection's `error` if it broke, which is raised here."""
        slow = listener if isinstance(listener, SlowReader) else None  # it gets a connection of its own
        connection = None if slow else self._take_idle()
        if connection is None:
            connection = await self._connect(url, slow)
        resent = False
        try:
            await listener.ready()
            while True:
                if connection.closed:
                    connection = await self._connect(url, slow)
                start = monotonic()
                reused = _may_be_stale(connection, start)
                listener.on_sent(start, reused, resent)
                await exchange(connection)
                if connection.error is None:
                    self.waited_s += monotonic() - connection.idle_since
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
        return connection

    def _closed_at_once(self, connection: Link, sent_at: float) -> bool:
        """A server that dropped an idle connection never saw the request, and is not to blame for it."""
        if connection.answered:
            return False
        return connection.at - sent_at < _CROSSING_S + 2 * self._round_trip_s

    def _take_idle(self) -> L | None:
        while self._idle:
            connection = self._idle.pop()
            if self.reuse and not connection.closed and monotonic() - connection.idle_since < IDLE_LIMIT_S:
                return connection
            connection.close()
        return None

    async def _connect(self, url: httpx.URL, slow: SlowReader | None) -> L:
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

    async def _dial(self, host: str, port: int, narrow: bool) -> L:
        errors: list[OSError] = []
        for peer in await self._addresses(host, port):
            try:
                connection = await self._take_over(await _connected(peer, port, narrow), host, narrow)
            except OSError as error:
                errors.append(error)
            else:
                self._peer = peer
                return connection
        raise _most_telling(errors)

    async def _take_over(self, connected: socket.socket, host: str, narrow: bool) -> L:
        loop = asyncio.get_running_loop()
        name = host if self._tls else None
        _, link = await loop.create_connection(self._new_link, sock=connected, ssl=self._tls, server_hostname=name)
        return link

    async def _addresses(self, host: str, port: int) -> list[str]:
        if self._peer:
            return [self._peer]
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        return [str(address[0]) for *_, address in found]

    def close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()


async def _connected(peer: str, port: int, narrow: bool) -> socket.socket:
    """`narrow`: with a small receive buffer. That is set first, since a window once offered is never taken back."""
    new = socket.socket(socket.AF_INET6 if ":" in peer else socket.AF_INET)
    try:
        new.setblocking(False)
        new.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if narrow:
            new.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER)
        await asyncio.get_running_loop().sock_connect(new, (peer, port))
    except BaseException as error:
        new.close()
        if isinstance(error, OSError) and error.errno:  # the loop's own words hold the address, and not the cause
            raise OSError(error.errno, os.strerror(error.errno)) from None
        raise
    return new


def _may_be_stale(connection: Link, now: float) -> bool:
    """One that was opened ahead of time and has waited long is as exposed as one that was used before."""
    return connection.used or now - connection.idle_since > IDLE_LIMIT_S


def _raise_if_died(connection: Link, resend_error: BaseException) -> None:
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


# HTTP/1.1 over httptools, built for thousands of token streams.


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
