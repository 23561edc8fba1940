"""One HTTP/1.1 connection that hands over body bytes as they arrive, with no task switch."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Protocol, cast

import httptools
import httpx

from loadgen.net.stamped import Respite

# One HTTP/1.1 connection that hands over body bytes as they arrive, with no task switch.


_HEAD_LIMIT = 256 << 10  # far above any real headers, which the parser would hold without end
QUOTED_BYTES = 80  # enough to tell which protocol answered
_FIRST_FINAL_STATUS = 200  # after a 1xx the real response is still to come


class Unfinished(httpx.TransportError):
    """The exchange ended in good order, but without its own mark of a complete answer."""


class Listener(Protocol):
    """Follows one exchange."""

    async def ready(self) -> None:
        """The connection is open. The request is written when this returns."""

    def on_sent(self, at: float, reused: bool, resent: bool) -> None: ...
    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None: ...
    def on_body(self, data: bytes, at: float) -> None: ...


# Asked after each read, with its size.
Patience = Callable[[int], Respite | None]


class Link(asyncio.Protocol):
    """A connection that carries one exchange at a time."""

    def __init__(self) -> None:
        self.closed = False
        self.used = False  # an exchange has ended on it
        self.at = monotonic()  # when the last read or the close came
        self.idle_since = self.at
        self.answered = False  # some byte of this exchange's response has come
        self.error: Exception | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def pause(self, seconds: float) -> None:
        """Leave what comes in the kernel's buffer for that long."""
        if not self.closed:
            self._transport.pause_reading()
            asyncio.get_running_loop().call_later(seconds, self._resume)

    def _resume(self) -> None:
        if not self.closed:
            self._transport.resume_reading()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._transport.abort()

    def _lost(self, exc: Exception | None) -> httpx.ReadError:
        how = "was reset" if exc else "closed"
        when = "before the answer was complete" if self.answered else "before any answer"
        return httpx.ReadError(f"the connection {how} {when}")


class Connection(Link):
    """The event loop calls it with bytes, and the parser calls its `on_` methods back."""

    def __init__(self) -> None:
        super().__init__()
        self.status = 0
        self._pieces: list[bytes] = []  # of the body, from the read in hand
        self.on_body = self._pieces.append  # the parser's callback, which costs no frame
        self._parser = httptools.HttpResponseParser(self)
        self._listener: Listener | None = None
        self._patience: Patience | None = None
        self._headers: dict[bytes, bytes] = {}
        self._unexplained = 0  # bytes read since the last piece of body

    def send(
        self, head: bytes, body: bytes, listener: Listener, done: Callable[[], None], patience: Patience | None = None
    ) -> None:
        """`done` is called once the exchange has ended, with `error` set if it broke."""
        self._listener = listener
        self._done = done
        self._patience = patience
        self.status = 0
        self.answered = False
        self._unexplained = 0
        self._transport.writelines((head, body))

    def close(self) -> None:
        self._listener = self._patience = None
        super().close()

    def _finish(self, error: Exception | None) -> None:
        if self._listener:
            self._listener = self._patience = None
            self.error = error
            self.used = True
            self.idle_since = self.at
            self._done()

    def data_received(self, data: bytes) -> None:
        self._take(data, monotonic())

    def received(self, data: bytes, at: float) -> Respite | None:
        """From a socket that knows when the bytes came, and so may be read late."""
        self._take(data, at)
        return self._patience(len(data)) if self._patience else None

    def _take(self, data: bytes, at: float) -> None:
        self.at = at
        if not self._listener:  # nobody asked
            if not self.used and not data.startswith(b"HTTP/"):  # a gRPC port speaks first
                self.error = httpx.DecodingError(f"not HTTP: {data[:QUOTED_BYTES]!r}")
            self.close()
            return
        self.answered = True
        self._unexplained += len(data)
        try:
            self._parse(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._finish(httpx.DecodingError(f"not HTTP ({error}): {data[:QUOTED_BYTES]!r}"))
            self.close()
        except Exception as error:  # loadgen's own bug, not the server's
            self._finish(RuntimeError(f"while reading a response: {error!r}"))
            self.close()

    def _parse(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            raise error.__context__ or RuntimeError(error) from None
        finally:
            self._hand_over()
        if self._unexplained > _HEAD_LIMIT:
            raise httptools.HttpParserError("the headers do not end")

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self.at = monotonic()
        framed = b"content-length" in self._headers or b"transfer-encoding" in self._headers
        if self.status and not framed and not exc:  # such a body ends with its connection
            self._finish(None)
            return
        self._finish(self._lost(exc))

    def on_message_begin(self) -> None:
        self._headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if self._listener and status >= _FIRST_FINAL_STATUS:
            self.status = status
            self._listener.on_head(status, self._headers)

    def _hand_over(self) -> None:
        """In one piece, unless the listener may want to hang up between two."""
        pieces = self._pieces
        if pieces and self._listener:
            self._unexplained = 0
            for piece in (b"".join(pieces),) if self._patience else pieces:
                self._listener.on_body(piece, self.at)
        pieces.clear()

    def on_message_complete(self) -> None:
        if self.status:
            self._hand_over()
            self._unexplained = 0
            self._finish(None)
            # After an early answer, the unsent rest of the request would spoil the next one.
            if not self._parser.should_keep_alive() or self._transport.get_write_buffer_size():
                self.close()


# A client that stops reading for a while, so that the server has to hold what it makes.


RECEIVE_BUFFER = 4096  # about the least that kernels allow, so that it fills within a few dozen events


class SlowReader:
    """Stands in front of a listener, so that no other exchange pays for it."""

    def __init__(self, listener: Listener, seconds: float, has_begun: Callable[[], bool]) -> None:
        self.connection: Link | None = None  # none with httpx's own transport, whose caller waits instead
        self.resumes_at = 0.0  # on the monotonic clock, once it has paused
        self._listener = listener
        self._seconds = seconds
        self._has_begun = has_begun

    async def ready(self) -> None:
        await self._listener.ready()

    def on_sent(self, at: float, reused: bool, resent: bool) -> None:
        self._listener.on_sent(at, reused, resent)

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self._listener.on_head(status, headers)

    def on_body(self, data: bytes, at: float) -> None:
        self._listener.on_body(data, at)
        if not self.resumes_at and self._has_begun():
            self.resumes_at = at + self._seconds
            if self.connection:
                self.connection.pause(self._seconds)
