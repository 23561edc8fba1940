"""One HTTP/1.1 connection that hands over body bytes as they arrive, with no task switch."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Protocol, cast

import httptools
import httpx

_HEAD_LIMIT = 256 << 10


class Listener(Protocol):
    """Follows one exchange."""

    async def ready(self) -> None:
        """The connection is open. The request is written when this returns."""

    def on_sent(self, at: float, reused: bool, resent: bool) -> None: ...
    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None: ...
    def on_body(self, data: bytes, at: float) -> None: ...


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.closed = False
        self.used = False
        self.idle_since = self.at = monotonic()  # `at`: when the last read or the close came
        self.status = 0
        self.answered = False
        self.error: Exception | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._listener: Listener | None = None
        self._headers: dict[bytes, bytes] = {}
        self._unexplained = 0  # bytes read since the last piece of body

    def send(self, head: bytes, body: bytes, listener: Listener, done: Callable[[], None]) -> None:
        self._listener, self._done = listener, done
        self.status, self.answered, self._unexplained = 0, False, 0
        self._transport.writelines((head, body))

    def close(self) -> None:
        self._listener = None
        if not self.closed:
            self.closed = True
            self._transport.abort()

    def _finish(self, error: Exception | None) -> None:
        if self._listener:
            self._listener, self.error, self.used, self.idle_since = None, error, True, self.at
            self._done()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.at = monotonic()
        if not self._listener:  # nobody asked
            self.close()
            return
        self.answered = True
        self._unexplained += len(data)
        try:
            self._parser.feed_data(data)
            if self._unexplained > _HEAD_LIMIT:
                raise httptools.HttpParserError("the headers do not end")
        except httptools.HttpParserCallbackError as error:  # loadgen's own bug, not the server's
            self._finish(RuntimeError(f"while reading a response: {error.__context__!r}"))
            self.close()
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._finish(httpx.DecodingError(f"not HTTP ({error}): {data[:80]!r}"))
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed, self.at = True, monotonic()
        framed = b"content-length" in self._headers or b"transfer-encoding" in self._headers
        if self.status and not framed and not exc:  # such a body ends with its connection
            self._finish(None)
            return
        how = "was reset" if exc else "closed"
        when = "before the answer was complete" if self.answered else "before any answer"
        self._finish(httpx.ReadError(f"the connection {how} {when}"))

    def on_message_begin(self) -> None:
        self._headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self._listener and (status := self._parser.get_status_code()) >= 200:
            self.status = status
            self._listener.on_head(status, self._headers)

    def on_body(self, data: bytes) -> None:
        self._unexplained = 0
        if self._listener:
            self._listener.on_body(data, self.at)

    def on_message_complete(self) -> None:
        if self.status:
            self._unexplained = 0
            self._finish(None)
            if not self._parser.should_keep_alive() or self._transport.get_write_buffer_size():
                self.close()
