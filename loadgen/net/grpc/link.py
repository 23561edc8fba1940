"""One HTTP/2 connection, which carries one gRPC call at a time.

It is built from the parts under grpclib's `Channel`. That class drops undelivered messages when a connection ends,
and ends every call at a GOAWAY. It would so blame the server when a gateway merely recycles a connection.
"""

import asyncio
import struct
from collections.abc import Callable, Coroutine, Generator
from time import monotonic
from types import coroutine
from typing import Any, cast

import h2.events
import httpx
from google.protobuf.message import DecodeError
from grpclib.client import Handler
from grpclib.config import Configuration
from grpclib.encoding.proto import ProtoCodec
from grpclib.protocol import Connection, EventsProcessor, Stream
from grpclib.stream import recv_message, send_message
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes
from hyperframe.frame import DataFrame, Frame, GoAwayFrame

from loadgen.net.connection import QUOTED_BYTES, Link

Reading = Coroutine[None, None, None]


@coroutine
def _more() -> Generator[None, None, None]:
    yield


class Inbox:
    """Holds the bytes of one response, and runs their reader as they arrive, with no task switch for a token.

    grpclib's own buffer is a queue, which would take a third of a token's CPU time.
    """

    def __init__(self) -> None:
        self.held = bytearray()
        self._ended = False
        self._reading: Reading | None = None

    async def run(self, reading: Reading) -> None:
        """Drive `reading` until it returns. It may await nothing but `recv_data`."""
        self._done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._reading = reading
        try:
            self._advance()
            await self._done
        finally:
            self._reading = None
            reading.close()

    async def recv_data(self, size: int) -> bytes:
        """Return `size` bytes, or fewer once the response has ended."""
        held = self.held
        while len(held) < size and not self._ended:
            await _more()
        data = bytes(held[:size])
        del held[:size]
        return data

    def add(self, data: bytes) -> None:
        self.held += data
        self._advance()

    def end(self) -> None:
        self._ended = True
        self._advance()

    def _advance(self) -> None:
        if not self._reading or self._done.done():
            return
        try:
            self._reading.send(None)
        except StopIteration:
            self._done.set_result(None)
        except Exception as error:  # loadgen's own bug, which the event loop would take for a broken connection
            self._done.set_exception(error)


Headers = list[tuple[str, str]]

_WINDOW = 4 << 20  # as gRPC's own clients have it, so that flow control never paces an answer
_MESSAGE_LIMIT = 32 << 20  # far above any honest one
_ACKNOWLEDGED_AT = _WINDOW // 16  # bytes. To acknowledge each token would add a tenth to its cost.
_FLUSH_S = 1.0  # a server that has stopped reading would keep the connection open
_TYPE_AT = 3  # in a frame's header
_SETTINGS = b"\x04"  # the type of a server's first frame
_CODEC = ProtoCodec()
_CONFIG = Configuration().__for_client__()
_H2_CONFIG = H2Configuration(
    header_encoding="latin-1",
    validate_inbound_headers=False,
    validate_outbound_headers=False,
    normalize_inbound_headers=False,
    normalize_outbound_headers=False,
)


class _H2(H2Connection):
    """Adapts h2's connection to be cheaper, and to finish calls after a GOAWAY."""

    call_ended = False

    def local_flow_control_window(self, stream_id: int) -> int:
        """Raise once the call has ended, or grpclib would wait for ever to send the rest of a request."""
        if self.call_ended:
            raise ProtocolError("the call has ended")
        return super().local_flow_control_window(stream_id)

    def _receive_frame(self, frame: Frame) -> list[h2.events.Event]:
        """Take data frames directly, since h2 makes a `repr` of each frame even when nothing is logged."""
        if type(frame) is DataFrame and not self.call_ended:
            frames, events = self._receive_data_frame(frame)
            if frames:
                self._prepare_for_sending(frames)
            return events
        return super()._receive_frame(frame)

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[h2.events.Event]]:
        """Keep the connection open. h2 would close it, though the server still answers accepted calls."""
        event = h2.events.ConnectionTerminated()
        event.error_code = frame.error_code
        event.last_stream_id = frame.last_stream_id
        return [], [event]


class _Connection(Connection):
    """Sends nothing after a read has closed the connection."""

    def flush(self) -> None:
        if not self.is_closing():
            super().flush()


class GrpcLink(Link):
    """Carries gRPC calls over one connection, one after another."""

    def __init__(self) -> None:
        super().__init__()
        self._h2 = _H2(_H2_CONFIG)
        self._stream: Stream | None = None
        self._release: Callable[[], None] | None = None
        self._greeted = False
        self._retired = False  # the server wants no more calls on it
        self._unacknowledged = 0
        self.inbox = Inbox()

    async def call(self, headers: Headers, request: Any) -> dict[str, str]:
        """Send the call's one message. Return the response's headers, which are empty if the call broke first."""
        self.answered = False
        self._h2.call_ended = False
        self.inbox = Inbox()
        if self.closed:
            self.error = self.error or self._lost(None)
            return {}
        stream = self._stream = self._grpc.create_stream()
        try:
            self._release = await stream.send_request(headers, _processor=self._processor)
            await send_message(stream, _CODEC, request, type(request), end=True)
        except (ProtocolError, RuntimeError) as error:  # it has ended meanwhile, maybe with an early answer
            self._end_call(httpx.WriteError(f"the call could not be sent: {error}"))
        return dict(await stream.recv_headers())

    async def reply(self, kind: Any) -> Any:
        """Return the next reply, or None at the end. It must run under `inbox.run`."""
        try:
            return await recv_message(cast(Stream, self.inbox), _CODEC, kind)
        except (AssertionError, struct.error):  # how grpclib says that half a message came
            self.error = self.error or httpx.DecodingError("the call ended in the middle of a message")
        except (DecodeError, NotImplementedError) as error:
            self.error = httpx.DecodingError(f"not Triton's gRPC: {error}")
        return None

    @property
    def trailers(self) -> dict[str, str]:
        assert self._stream
        return dict(self._stream.trailers or ())

    def finish(self) -> None:
        """Get ready for the next call, or close if the connection cannot take one."""
        self.used = True
        self.idle_since = self.at
        is_whole = self._h2.call_ended and self._stream and not self._stream.closable and not self.error
        if self.closed or self._retired or not is_whole:
            self.close()
        elif self._release:
            self._release()
        self._stream = self._release = None

    def close(self) -> None:
        """Close the connection. An open call is cancelled first, as a gRPC client would do."""
        if not self.closed and self._stream and self._stream.id and self._stream.closable:
            self._stream.reset_nowait(ErrorCodes.CANCEL)
            self.closed = True
            self._transport.close()  # to abort would throw the cancellation away unsent
            asyncio.get_running_loop().call_later(_FLUSH_S, self._transport.abort)
        super().close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._h2.initiate_connection()
        self._h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW, SettingCodes.ENABLE_PUSH: 0})
        self._h2.increment_flow_control_window(_WINDOW)
        self._grpc = _Connection(self._h2, self._transport, config=_CONFIG)
        self._processor = EventsProcessor(Handler(), self._grpc)
        self._grpc.flush()

    def data_received(self, data: bytes) -> None:
        self.at = monotonic()
        try:
            if not self._greeted and data[_TYPE_AT : _TYPE_AT + 1] not in (_SETTINGS, b""):
                raise ProtocolError("it is not HTTP/2")
            self._greeted = True
            if len(self.inbox.held) > _MESSAGE_LIMIT:
                raise ProtocolError(f"one message is larger than {_MESSAGE_LIMIT >> 20} MB")
            events = self._h2.receive_data(data)
        except ProtocolError as error:
            self.answered = True
            self.error = httpx.DecodingError(f"not gRPC ({error}): {data[:QUOTED_BYTES]!r}")
            self._end_call(self.error)
            self.close()
            return
        for event in events:
            self._take(event)
        self._grpc.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self.at = monotonic()
        self._end_call(self._lost(exc))
        self._processor.close()

    def _take(self, event: h2.events.Event) -> None:
        if type(event) is h2.events.DataReceived:
            self._unacknowledged += event.flow_controlled_length
            if self._unacknowledged > _ACKNOWLEDGED_AT:
                self._grpc.ack(event.stream_id, self._unacknowledged)
                self._unacknowledged = 0
            self.inbox.add(event.data)
        elif isinstance(event, h2.events.ConnectionTerminated):
            self._go_away(event)
        elif isinstance(event, h2.events.StreamReset):
            self.answered |= event.error_code != ErrorCodes.REFUSED_STREAM  # that one may be sent again
            self._end_call(httpx.ReadError(f"the call was reset with {_named(event.error_code)}"))
        elif isinstance(event, h2.events.StreamEnded):
            self._end_call(None)
        elif isinstance(event, h2.events.RemoteSettingsChanged) and not self._h2.remote_settings.max_concurrent_streams:
            self._retire()
        elif type(event) in self._processor.processors:
            self.answered |= isinstance(event, h2.events.ResponseReceived)
            self._processor.process(event)

    def _go_away(self, goaway: h2.events.ConnectionTerminated) -> None:
        self._retire()
        if self._stream and (goaway.error_code or (self._stream.id or 0) > (goaway.last_stream_id or 0)):
            self._end_call(httpx.ReadError(f"the connection was ended with GOAWAY {_named(goaway.error_code)}"))

    def _retire(self) -> None:
        self._retired = True
        if not self._stream:
            self.close()

    def _end_call(self, error: Exception | None) -> None:
        """Wake the call wherever it waits. It still reads everything that has arrived."""
        stream = self._stream
        if not stream or self._h2.call_ended:
            return
        self._h2.call_ended = True
        self.error = self.error or error
        stream.headers = stream.headers or []
        stream.headers_received.set()
        stream.window_updated.set()
        self.inbox.end()


def _named(code: int | None) -> str:
    return next((known.name for known in ErrorCodes if known == code), f"code {code}")
