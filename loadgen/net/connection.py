"""One HTTP/1.1 connection. It hands a response's bytes to a listener as they arrive, with no task switch."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Protocol, cast

import httptools
import httpx

from loadgen.net.stamped import ReadDelay

QUOTED_BYTES = 80  # enough to tell which protocol answered
_HEAD_LIMIT = 256 << 10  # far above any real headers. The parser itself has no limit.
_FIRST_FINAL_STATUS = 200  # after a 1xx the real response is still to come

# It is called after each read, with its size, and says how long the next read may wait.
DelayRead = Callable[[int], ReadDelay | None]


class Unfinished(httpx.TransportError):
    """The exchange ended in good order, but without the protocol's mark of a complete answer."""


class Listener(Protocol):
    """Is told of each step of one exchange. Times are on the monotonic clock."""

    async def ready(self) -> None:
        """Called once the connection is open. The request is written when this returns."""

    def on_sent(self, at: float, reused: bool, resent: bool) -> None: ...
    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None: ...
    def on_body(self, data: bytes, at: float) -> None: ...


class Link(asyncio.Protocol):
    """Holds what HTTP and gRPC connections have in common. Each carries one exchange at a time."""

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
        """Stop reading for that long."""
        if not self.closed:
            self._transport.pause_reading()
            asyncio.get_running_loop().call_later(seconds, self._resume)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._transport.abort()

    def _resume(self) -> None:
        if not self.closed:
            self._transport.resume_reading()

    def _lost(self, exc: Exception | None) -> httpx.ReadError:
        how = "was reset" if exc else "closed"
        when = "before the answer was complete" if self.answered else "before any answer"
        return httpx.ReadError(f"the connection {how} {when}")


class Connection(Link):
    """Parses responses with httptools. The event loop gives it bytes, and the parser calls its `on_` methods."""

    def __init__(self) -> None:
        super().__init__()
        self.status = 0
        self._pieces: list[bytes] = []  # of the body, from the current read
        self.on_body = self._pieces.append  # a callback in C costs less than a method
        self._parser = httptools.HttpResponseParser(self)
        self._listener: Listener | None = None
        self._delay_read: DelayRead | None = None
        self._headers: dict[bytes, bytes] = {}
        self._bytes_since_body = 0

    def send(
        self,
        head: bytes,
        body: bytes,
        listener: Listener,
        done: Callable[[], None],
        delay_read: DelayRead | None = None,
    ) -> None:
        """Write a request. `done` is called once the exchange has ended, with `error` set if it broke."""
        self._listener = listener
        self._done = done
        self._delay_read = delay_read
        self.status = 0
        self.answered = False
        self._bytes_since_body = 0
        self._transport.writelines((head, body))

    def close(self) -> None:
        self._listener = self._delay_read = None
        super().close()

    def data_received(self, data: bytes) -> None:
        """Take bytes from the event loop's own transport."""
        self._parse(data, monotonic())

    def received(self, data: bytes, at: float) -> ReadDelay | None:
        """Take bytes from a socket that knows when they arrived, and so may be read late."""
        self._parse(data, at)
        return self._delay_read(len(data)) if self._delay_read else None

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self.at = monotonic()
        is_framed = b"content-length" in self._headers or b"transfer-encoding" in self._headers
        ends_with_connection = self.status and not is_framed and not exc
        self._finish(None if ends_with_connection else self._lost(exc))

    def on_message_begin(self) -> None:
        self._headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if self._listener and status >= _FIRST_FINAL_STATUS:
            self.status = status
            self._listener.on_head(status, self._headers)

    def on_message_complete(self) -> None:
        if self.status:
            self._hand_over_body()
            self._bytes_since_body = 0
            self._finish(None)
            # After an early answer, the unsent rest of the request would spoil the next one.
            if not self._parser.should_keep_alive() or self._transport.get_write_buffer_size():
                self.close()

    def _parse(self, data: bytes, at: float) -> None:
        self.at = at
        if not self._listener:  # no request is open
            if not self.used and not data.startswith(b"HTTP/"):  # a gRPC port speaks first
                self.error = httpx.DecodingError(f"not HTTP: {data[:QUOTED_BYTES]!r}")
            self.close()
            return
        self.answered = True
        self._bytes_since_body += len(data)
        try:
            try:
                self._parser.feed_data(data)
            finally:
                if self._pieces:
                    self._hand_over_body()
            if self._bytes_since_body > _HEAD_LIMIT:
                raise httptools.HttpParserError("the headers do not end")
        except Exception as error:
            self._finish(_reading_error(error, data))
            self.close()

    def _hand_over_body(self) -> None:
        """Give the listener what this read held. One that may disconnect at an exact token gets each chunk alone."""
        pieces = self._pieces
        if pieces and self._listener:
            self._bytes_since_body = 0
            for piece in (b"".join(pieces),) if self._delay_read else pieces:
                self._listener.on_body(piece, self.at)
        pieces.clear()

    def _finish(self, error: Exception | None) -> None:
        if self._listener:
            self._listener = self._delay_read = None
            self.error = error
            self.used = True
            self.idle_since = self.at
            self._done()


def _reading_error(error: Exception, data: bytes) -> Exception:
    """Blame the server only for what the parser refused. Any other exception is a bug in loadgen."""
    if isinstance(error, httptools.HttpParserCallbackError):
        return RuntimeError(f"while reading a response: {error.__context__ or error!r}")
    if isinstance(error, httptools.HttpParserError | httptools.HttpParserUpgrade):
        return httpx.DecodingError(f"not HTTP ({error}): {data[:QUOTED_BYTES]!r}")
    return RuntimeError(f"while reading a response: {error!r}")


class SlowReader:
    """Wraps a listener, and stops reading for a while once the answer has begun.

    The server then has to hold the tokens that it generates.
    """

    def __init__(self, listener: Listener, seconds: float, has_begun: Callable[[], bool]) -> None:
        self.connection: Link | None = None  # None with httpx's own transport, whose caller waits instead
        self.resumes_at = 0.0  # it is set once the pause has begun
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
