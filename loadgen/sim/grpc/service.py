"""The calls of GRPCInferenceService. Every model is decoupled, so only the streaming call generates."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from grpclib.const import Cardinality, Handler, Status
from grpclib.exceptions import GRPCError
from grpclib.server import Stream

from loadgen.sim.apis.base import Json
from loadgen.sim.app import App
from loadgen.sim.asgi import Message, Peer
from loadgen.sim.generation import Refusal
from loadgen.sim.grpc.schema import MESSAGES, datatype_of, dims_of, max_batch_size, read_body, shape_of, write_response

_DATA = b"data: "


class Dropped(Exception):
    """The application left its answer unfinished."""


class InProcessRequest:
    """Sends one request to the HTTP application with no socket, so that both ports have the same bugs.

    Leaving its context before the answer's end is a disconnect.
    """

    def __init__(self, app: App, peer: Peer, authorization: str, path: str, body: Json | None = None) -> None:
        headers = [(b"authorization", authorization.encode())]
        self._scope = {"method": "GET" if body is None else "POST", "path": path, "headers": headers, "client": peer}
        self._app = app
        self._to_app: asyncio.Queue[Message] = asyncio.Queue()
        self._from_app: asyncio.Queue[Message] = asyncio.Queue()
        self._to_app.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

    def __enter__(self) -> "InProcessRequest":
        self._task = asyncio.create_task(self._app(self._scope, self._to_app.get, self._from_app.put))
        self._task.add_done_callback(lambda _: self._from_app.put_nowait({}))
        return self

    def __exit__(self, *_: object) -> None:
        self._to_app.put_nowait({"type": "http.disconnect"})

    async def page(self) -> Any:
        await self._start()
        return json.loads((await self._next())["body"])

    async def events(self) -> AsyncIterator[Json]:
        await self._start()
        more = True
        while more:
            message = await self._next()
            more = message.get("more_body", False)
            for line in message["body"].splitlines():
                if line.startswith(_DATA + b"{"):  # gRPC has no pings among its messages
                    yield json.loads(line.removeprefix(_DATA))

    async def _start(self) -> None:
        status = (await self._next())["status"]
        if status != 200:
            error = json.loads((await self._next())["body"])["error"]
            raise Refusal(status, error["message"] if isinstance(error, dict) else error)

    async def _next(self) -> Message:
        message = await self._from_app.get()
        if not message:
            raise Dropped
        return message


_PREFIX = "/inference.GRPCInferenceService/"
_WANTS_FINAL = "triton_enable_empty_final_response"
_UNAUTHORISED = 401

_Call = Stream[Any, Any]


class Service:
    """Handles the gRPC calls."""

    def __init__(self, app: App, drop: Callable[[Peer], None]) -> None:
        self._app = app
        self._drop = drop

    def __mapping__(self) -> dict[str, Handler]:
        request, reply = MESSAGES["Request"], MESSAGES["StreamResponse"]
        handlers = {
            "ServerLive": self._page("/v2/health/live", "Flag", _yes),
            "ServerReady": self._page("/v2/health/ready", "Flag", _yes),
            "ServerMetadata": self._page("/v2", "ServerMetadata", dict),
            "RepositoryIndex": self._page("/v2/repository/index", "RepositoryIndex", _index),
            "ModelReady": self._page("/v2/models/{}/ready", "Flag", _yes),
            "ModelMetadata": self._page("/v2/models/{}", "ModelMetadata", _metadata),
            "ModelConfig": self._page("/v2/models/{}/config", "ModelConfig", _config),
            "ModelInfer": Handler(_not_for_decoupled, Cardinality.UNARY_UNARY, request, MESSAGES["Response"]),
            "ModelStreamInfer": Handler(self._stream_infer, Cardinality.STREAM_STREAM, request, reply),
        }
        return {_PREFIX + method: handler for method, handler in handlers.items()}

    def _page(self, path: str, reply: str, fields: Callable[[Any], Json]) -> Handler:
        async def answer(call: _Call) -> None:
            request: Any = await call.recv_message()
            try:
                page = await self._fetch(call, path, request.name)
            except Refusal as refusal:
                raise GRPCError(Status.NOT_FOUND, refusal.message) from None
            await call.send_message(MESSAGES[reply](**fields(page)))

        return Handler(answer, Cardinality.UNARY_UNARY, MESSAGES["ModelRequest"], MESSAGES[reply])

    async def _fetch(self, call: _Call, path: str, model: str, peer: Peer | None = None) -> Any:
        try:
            with self._ask(call, peer or _peer(call), path.format(model)) as inside:
                return await inside.page()
        except Refusal as refusal:
            if refusal.status == _UNAUTHORISED:
                raise GRPCError(Status.UNAUTHENTICATED, refusal.message) from None
            raise Refusal(refusal.status, f"Request for unknown model: '{model}' is not found") from None

    async def _stream_infer(self, call: _Call) -> None:
        """An error is a message, and the call still ends OK. The requests of one call are served in turn."""
        async for request in call:
            try:
                await self._infer(call, request)
            except Refusal as refusal:  # it was never begun, so no flag follows
                await call.send_message(MESSAGES["StreamResponse"](error_message=refusal.message))
            except Dropped:
                self._drop(_peer(call))
                return

    async def _infer(self, call: _Call, request: Any) -> None:
        model = request.model_name
        # Not in the client's name, or the barrier would take this for its request.
        metadata = await self._fetch(call, "/v2/models/{}", model, peer=("", 0))
        body = read_body(request, [entry["name"] for entry in metadata["inputs"]])
        wants_final = body.pop(_WANTS_FINAL, False)
        with self._ask(call, _peer(call), f"/v2/models/{model}/generate_stream", body) as inside:
            async for event in inside.events():
                await _send(call, event, final=False)
        if wants_final:
            await _send(call, {"model_name": model}, final=True)

    def _ask(self, call: _Call, peer: Peer, path: str, body: Json | None = None) -> InProcessRequest:
        assert call.metadata is not None
        return InProcessRequest(self._app, peer, str(call.metadata.get("authorization", "")), path, body)


def _peer(call: _Call) -> Peer:
    return call.peer.addr() or ("", 0)


def _send(call: _Call, event: Json, final: bool) -> Awaitable[None]:
    error = event.pop("error", None)
    response = write_response(event, final)
    return call.send_message(MESSAGES["StreamResponse"](error_message=error, infer_response=response))


async def _not_for_decoupled(call: _Call) -> None:
    raise GRPCError(Status.UNIMPLEMENTED, "ModelInfer RPC doesn't support models with decoupled transaction policy")


def _yes(page: Json) -> Json:
    return {"value": True}


def _index(page: list[Json]) -> Json:
    return {"models": page}


def _metadata(page: Json) -> Json:
    model = page["name"]
    names = [entry["name"] for entry in page["inputs"]]
    inputs = [{"name": name, "datatype": datatype_of(name).name, "shape": shape_of(model, name)} for name in names]
    return {"name": model, "inputs": inputs}


def _config(page: Json) -> Json:
    inputs = [
        entry | {"data_type": datatype_of(entry["name"]).number, "dims": dims_of(entry["name"])}
        for entry in page["input"]
    ]
    return {"config": page | {"input": inputs, "max_batch_size": max_batch_size(page["name"])}}
