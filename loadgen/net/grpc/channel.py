"""Serves the paths of Triton's HTTP API by making the gRPC calls that correspond to them.

The rest of loadgen then treats both of Triton's ports alike.
"""

import re
import ssl
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import unquote

import httpx
import msgspec
from grpclib.const import Status
from grpclib.metadata import decode_grpc_message

from loadgen.model.endpoint import Dialect, Target
from loadgen.model.format import Json
from loadgen.net.connection import Listener, Unfinished
from loadgen.net.grpc import messages
from loadgen.net.grpc.link import GrpcLink, Headers, Reading
from loadgen.net.grpc.messages import Unsendable, event_of, infer_request
from loadgen.net.transport import Pool
from loadgen.version import __version__

_MODEL_PATH = re.compile(r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?(?P<route>/\w+)?")


class PageRoute(NamedTuple):
    path: str  # with MODEL in the place of a model's root
    model: str = ""
    version: str = ""


class PageCall(NamedTuple):
    """The gRPC call that takes the place of one of Triton's small HTTP pages."""

    method: str
    reply: Any  # its message class
    content: Callable[[Any], object]  # gives the page's JSON, or None where HTTP would give an error status


def read_route(path: str) -> PageRoute:
    found = _MODEL_PATH.fullmatch(path)
    if not found:
        return PageRoute(path)
    name, version, route = found.groups(default="")
    return PageRoute(f"MODEL{route}", unquote(name), version)


def _server(reply: Any) -> Json:
    return {"name": str(reply.name), "version": str(reply.version)}


def _health(reply: Any) -> Json | None:
    return {} if reply.well else None


def _index(reply: Any) -> list[Json]:
    """List the models. One that was never loaded has no state, as over HTTP."""
    return [{"name": str(model.name), **({"state": str(model.state)} if model.state else {})} for model in reply.models]


def _metadata(reply: Any) -> Json:
    inputs = [{"name": str(one.name), "datatype": str(one.datatype), "shape": list(one.shape)} for one in reply.inputs]
    return {"inputs": inputs}


def _config(reply: Any) -> Json:
    return {
        "input": [{"name": str(one.name), "optional": one.optional} for one in reply.config.input],
        "model_transaction_policy": {"decoupled": reply.config.model_transaction_policy.decoupled},
    }


PAGES = {
    "/health": PageCall(
        "ServerLive", messages.Health, _health
    ),  # loadgen asks for this to see whether a port is in use
    "/v2": PageCall("ServerMetadata", messages.Named, _server),
    "/v2/health/live": PageCall("ServerLive", messages.Health, _health),
    "/v2/health/ready": PageCall("ServerReady", messages.Health, _health),
    "/v2/repository/index": PageCall("RepositoryIndex", messages.Index, _index),
    "MODEL": PageCall("ModelMetadata", messages.Metadata, _metadata),
    "MODEL/config": PageCall("ModelConfig", messages.ConfigResponse, _config),
    "MODEL/ready": PageCall("ModelReady", messages.Health, _health),
}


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


class ReplyTranslator:
    """Gives a listener the replies of a call, as the status and events that Triton would send over HTTP.

    The status waits for the first reply, since a refused call opens like any other.
    """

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
        """Check the response's headers, since a gateway may answer in plain HTTP."""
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
        """Pass one response on as an event. Return False if it cannot be read."""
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
        """Report an error. Once the answer has begun, the error becomes an event in it."""
        if not self._status:
            self._begin(status)
        self._listener.on_body(b"data: %s\n\n" % _encode({"error": message}), self._link.at)

    def _begin(self, status: int) -> None:
        self._status = status
        headers = {name.encode("latin-1"): value.encode("latin-1") for name, value in self._headers.items()}
        self._listener.on_head(int(status), headers)


def _is_final(reply: Any) -> bool | None:
    """Return the reply's final-response flag. It is None from an old Triton, or if no model saw the request."""
    return next((bool(one.value.bool_param) for one in reply.infer_response.parameters if one.key == _FINAL), None)


def _refusal(message: str) -> int:
    """Guess the HTTP status of an error in a stream, which has no code."""
    if _NOT_NOW.search(message):
        return HTTPStatus.SERVICE_UNAVAILABLE
    return HTTPStatus.NOT_FOUND if _UNKNOWN_MODEL in message else HTTPStatus.BAD_REQUEST


_SERVICE = "/inference.GRPCInferenceService/"
_GENERATING = ("MODEL/generate", "MODEL/generate_stream")
_ASK_FOR_FINAL = "triton_enable_empty_final_response"
# HTTP/2 forbids the first four, and the others would break the framing. A pasted header may be any of them.
_NOT_METADATA = (
    *("connection", "keep-alive", "proxy-connection", "upgrade"),
    *("host", "te", "content-type", "grpc-encoding", "grpc-accept-encoding"),
)

_Read = Callable[[ReplyTranslator], Reading]


class Channel(Pool[GrpcLink]):
    """Sends gRPC calls to one server.

    Each call in flight has a connection of its own, so none queues unseen behind a gateway's limit on streams.
    """

    def __init__(self, target: Target, tls: ssl.SSLContext | None) -> None:
        url = httpx.URL(target.base)
        super().__init__(url, tls, GrpcLink)
        if tls:
            tls.set_alpn_protocols(["h2"])
        metadata = {name: value for name, value in target.headers.items() if name not in _NOT_METADATA}
        self._headers: Headers = [
            (":scheme", "https" if tls else "http"),
            (":authority", target.headers.get("host") or url.netloc.decode()),
            ("te", "trailers"),
            ("content-type", "application/grpc"),
            *({"user-agent": f"loadgen/{__version__}"} | metadata).items(),
        ]

    async def send(self, path: str, body: bytes | None, listener: Listener, dialect: Dialect | None) -> None:
        route = read_route(path)
        if route.path in _GENERATING and body is not None and dialect:
            await self._generate(route, body, listener, dialect)
        elif page := PAGES.get(route.path):
            request = messages.Named(name=route.model or None, version=route.version or None)
            await self._call(page.method, request, listener, lambda replies: replies.unary(page.reply, page.content))
        else:
            await _refuse(listener, HTTPStatus.NOT_FOUND, f"gRPC has nothing for {path}")

    async def _generate(self, route: PageRoute, body: bytes, listener: Listener, dialect: Dialect) -> None:
        """Use the streaming call for a decoupled model. Triton requires that even for an answer in one piece."""
        try:
            request = infer_request(route.model, route.version, body, dialect.tensors)
        except Unsendable as error:
            await _refuse(listener, HTTPStatus.BAD_REQUEST, str(error))
            return
        if dialect.decoupled:
            request.parameters.add(key=_ASK_FOR_FINAL, value={"bool_param": True})
            await self._call(
                "ModelStreamInfer", request, listener, lambda replies: replies.stream(messages.StreamResponse)
            )
        else:
            whole = partial(_whole_answer, route.model)
            await self._call(
                "ModelInfer", request, listener, lambda replies: replies.unary(messages.InferResponse, whole)
            )

    async def _call(self, method: str, request: Any, listener: Listener, read: _Read) -> None:
        headers = [(":method", "POST"), (":path", _SERVICE + method), *self._headers]
        await self.run_exchange(listener, partial(_exchange, headers, request, listener, read))


def _whole_answer(model: str, response: Any) -> Json:
    return {"model_name": model} | event_of(response)


async def _exchange(headers: Headers, request: Any, listener: Listener, read: _Read, link: GrpcLink) -> None:
    replies = ReplyTranslator(link, listener, await link.call(headers, request))
    await link.inbox.run(read(replies))
    link.finish()


async def _refuse(listener: Listener, status: int, why: str) -> None:
    """Answer with an error without making a call. It still waits for its turn, or a burst would never start."""
    await listener.ready()
    listener.on_sent(monotonic(), False, False)
    listener.on_head(int(status), {})
    listener.on_body(why.encode(), monotonic())
