"""Tells a listener of a call's replies, in the statuses and events that Triton would have sent over HTTP."""

import re
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import httpx
import msgspec
from grpclib.const import Status
from grpclib.metadata import decode_grpc_message

from loadgen.net.connection import Listener, Unfinished
from loadgen.net.grpc.link import GrpcLink
from loadgen.net.grpc.tensors import event_of

_FINAL = "triton_final_response"
_NOT_NOW = re.compile(r"not ready|not at ready state|server is (stopping|exiting)", re.I)
_UNKNOWN_MODEL = "Request for unknown model"
_CODES = {str(status.value): status for status in Status}
# Any other code is the server's own failure.
_AS_HTTP = {
    Status.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    Status.FAILED_PRECONDITION: HTTPStatus.BAD_REQUEST,
    Status.OUT_OF_RANGE: HTTPStatus.BAD_REQUEST,
    Status.ALREADY_EXISTS: HTTPStatus.BAD_REQUEST,
    Status.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    Status.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    Status.NOT_FOUND: HTTPStatus.NOT_FOUND,
    Status.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    Status.UNIMPLEMENTED: HTTPStatus.NOT_IMPLEMENTED,
    Status.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    Status.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
}
_TOO_LARGE = "larger than max"  # gRPC calls a request above its size limit RESOURCE_EXHAUSTED too
_PAGE_KEPT = 64 << 10  # of a gateway's error page
_encode = msgspec.json.Encoder().encode


class Relay:
    """The status waits for the first reply, since a call that is refused opens as well as any other."""

    def __init__(self, link: GrpcLink, listener: Listener, headers: dict[str, str]) -> None:
        self._link = link
        self._listener = listener
        self._headers = headers
        self._status = 0

    async def stream(self, kind: Any) -> None:
        if not await self._is_grpc():
            return
        last = None
        while (reply := await self._link.reply(kind)) is not None:
            last = reply
            if error := last.error_message:
                message = error.decode(errors="replace")
                self._fail(message, _refusal(message) if _is_final(last) is None else HTTPStatus.OK)
            elif not self._event(last.infer_response):
                return
        if self._ended_well() and last is not None and _is_final(last) is False:
            self._link.error = Unfinished("the call ended before its final response")

    async def unary(self, kind: Any, content: Callable[[Any], object]) -> None:
        if not await self._is_grpc():
            return
        last = None
        while (reply := await self._link.reply(kind)) is not None:
            last = reply
        if not self._ended_well() or last is None:
            return
        try:
            page = content(last)
        except ValueError as error:
            self._link.error = httpx.DecodingError(str(error))
            return
        self._begin(HTTPStatus.BAD_REQUEST if page is None else HTTPStatus.OK)
        self._listener.on_body(_encode(page), self._link.at)

    async def _is_grpc(self) -> bool:
        """A gateway may answer in plain HTTP."""
        status = self._headers.get(":status", "")
        if not status.isdecimal():
            self._link.error = self._link.error or httpx.DecodingError("not gRPC: the response has no status")
        elif int(status) != HTTPStatus.OK:
            self._begin(int(status))
            said = decode_grpc_message(self._headers.get("grpc-message", ""))
            self._listener.on_body(said.encode() or await self._link.inbox.recv_data(_PAGE_KEPT), self._link.at)
        elif not (kind := self._headers.get("content-type", "")).startswith("application/grpc"):
            self._link.error = httpx.DecodingError(f"not gRPC: the content type is {kind!r}")
        else:
            return True
        return False

    def _event(self, response: Any) -> bool:
        """False if it cannot be read."""
        try:
            event = event_of(response)
        except ValueError as error:
            self._link.error = httpx.DecodingError(str(error))
            return False
        if not self._status:
            self._begin(HTTPStatus.OK)
        if event:  # the final response may hold only its flag
            self._listener.on_body(b"data: %s\n\n" % _encode(event), self._link.at)
        return True

    def _ended_well(self) -> bool:
        if self._link.error:
            return False
        trailers = self._link.trailers or self._headers  # a call that fails at once has only the one set
        self._headers |= trailers
        if "grpc-status" not in trailers:
            self._link.error = httpx.ReadError("the call ended with no status")
            return False
        code = _CODES.get(trailers["grpc-status"], Status.UNKNOWN)
        if code is Status.OK:
            return True
        message = decode_grpc_message(trailers.get("grpc-message", "")) or f"gRPC status {code.name}"
        status = _AS_HTTP.get(code, HTTPStatus.INTERNAL_SERVER_ERROR)
        self._fail(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE if _TOO_LARGE in message else status)
        return False

    def _fail(self, message: str, status: int) -> None:
        """Once the answer has begun, an error is an event in it."""
        if not self._status:
            self._begin(status)
        self._listener.on_body(b"data: %s\n\n" % _encode({"error": message}), self._link.at)

    def _begin(self, status: int) -> None:
        self._status = status
        headers = {name.encode("latin-1"): value.encode("latin-1") for name, value in self._headers.items()}
        self._listener.on_head(int(status), headers)


def _is_final(reply: Any) -> bool | None:
    """None where it has no such flag: Triton refused the request before any model saw it, or is older than flags."""
    return next((bool(one.value.bool_param) for one in reply.infer_response.parameters if one.key == _FINAL), None)


def _refusal(message: str) -> int:
    """An error in a stream has no code."""
    if _NOT_NOW.search(message):
        return HTTPStatus.SERVICE_UNAVAILABLE
    return HTTPStatus.NOT_FOUND if _UNKNOWN_MODEL in message else HTTPStatus.BAD_REQUEST
