"""Stands in for the HTTP transport: it takes a path of Triton's HTTP API, and makes the call that stands for it."""

import ssl
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from time import monotonic
from typing import Any

import httpx

from loadgen.model.endpoint import Dialect, Target
from loadgen.model.format import Json
from loadgen.net.connection import Listener
from loadgen.net.grpc import messages
from loadgen.net.grpc.inbox import Reading
from loadgen.net.grpc.link import GrpcLink, Headers
from loadgen.net.grpc.pages import PAGES, Route, read_route
from loadgen.net.grpc.relay import Relay
from loadgen.net.grpc.tensors import Unsendable, event_of, infer_request
from loadgen.net.pool import Pool
from loadgen.version import __version__

_SERVICE = "/inference.GRPCInferenceService/"
_GENERATING = ("MODEL/generate", "MODEL/generate_stream")
_ASK_FOR_FINAL = "triton_enable_empty_final_response"
# HTTP/2 forbids the first four, and the others would break the framing. A pasted header may be any of them.
_NOT_METADATA = (
    *("connection", "keep-alive", "proxy-connection", "upgrade"),
    *("host", "te", "content-type", "grpc-encoding", "grpc-accept-encoding"),
)

_Read = Callable[[Relay], Reading]


class Channel(Pool[GrpcLink]):
    """Each call in flight has a connection to itself, so none queues unseen behind a gateway's limit on streams."""

    def __init__(self, target: Target, tls: ssl.SSLContext | None) -> None:
        super().__init__(tls, GrpcLink)
        if tls:
            tls.set_alpn_protocols(["h2"])
        self._url = httpx.URL(target.base)
        metadata = {name: value for name, value in target.headers.items() if name not in _NOT_METADATA}
        self._headers: Headers = [
            (":scheme", "https" if tls else "http"),
            (":authority", target.headers.get("host") or self._url.netloc.decode()),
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
            await self._call(page.method, request, listener, lambda relay: relay.unary(page.reply, page.content))
        else:
            await _refuse(listener, HTTPStatus.NOT_FOUND, f"gRPC has nothing for {path}")

    async def _generate(self, route: Route, body: bytes, listener: Listener, dialect: Dialect) -> None:
        """Triton serves a decoupled model only on the streaming call, even for an answer in one piece."""
        try:
            request = infer_request(route.model, route.version, body, dialect.tensors)
        except Unsendable as error:
            await _refuse(listener, HTTPStatus.BAD_REQUEST, str(error))
            return
        if dialect.decoupled:
            request.parameters.add(key=_ASK_FOR_FINAL, value={"bool_param": True})
            await self._call("ModelStreamInfer", request, listener, lambda relay: relay.stream(messages.StreamResponse))
        else:
            whole = partial(_whole_answer, route.model)
            await self._call("ModelInfer", request, listener, lambda relay: relay.unary(messages.InferResponse, whole))

    async def _call(self, method: str, request: Any, listener: Listener, read: _Read) -> None:
        headers = [(":method", "POST"), (":path", _SERVICE + method), *self._headers]
        await self.carry(self._url, listener, partial(_exchange, headers, request, listener, read))


def _whole_answer(model: str, response: Any) -> Json:
    return {"model_name": model} | event_of(response)


async def _exchange(headers: Headers, request: Any, listener: Listener, read: _Read, link: GrpcLink) -> None:
    relay = Relay(link, listener, await link.call(headers, request))
    await link.inbox.run(read(relay))
    link.finish()


async def _refuse(listener: Listener, status: int, why: str) -> None:
    """With no call. It still waits its turn, so that a burst is not left one short."""
    await listener.ready()
    listener.on_sent(monotonic(), False, False)
    listener.on_head(int(status), {})
    listener.on_body(why.encode(), monotonic())
