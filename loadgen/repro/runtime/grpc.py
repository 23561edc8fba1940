"""A script's connection to Triton's gRPC port. It turns the replies into the events that Triton sends over HTTP."""

import asyncio
import json
import math
import re
import struct
import threading
from collections.abc import Coroutine
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from grpclib.client import Channel
from grpclib.const import Cardinality
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from loadgen.net.grpc.messages import STRUCT_CODES
from loadgen.repro.runtime.http import connection_problem, credentials, tls_context
from loadgen.repro.runtime.reading import Problem

# The fields of Triton's grpc_service.proto that are needed. A * marks a list.
_PROTO = {
    "Value": "bool bool 1, int64 int 2, string str 3, double float 4",
    "Entry": "string key 1, Value value 2",
    "Tensor": "string name 1, string datatype 2, int64* shape 3",
    "Request": "string model 1, string version 2, Entry* parameters 4, Tensor* inputs 5, bytes* contents 7",
    "Response": "Entry* parameters 4, Tensor* outputs 5, bytes* contents 6",
    "StreamResponse": "bytes error 1, Response response 2",
}
_NOT_METADATA = re.compile("host|te|user-agent|content-type|connection|grpc-.*")  # grpclib sets these itself


class GrpcConnection:
    """Makes one call of ModelStreamInfer, or of ModelInfer if the model is not decoupled."""

    status = 200  # an error arrives as an event

    def __init__(
        self, url: str, model: str, version: str, inputs: dict[str, Any], decoupled: bool, scheme: str = "grpc"
    ) -> None:
        """`inputs` has the datatype and shape of each input tensor. Any other field of a body is a parameter."""
        self._url = urlsplit(url if "://" in url else f"{scheme}://{url}")
        self._model, self._version, self._inputs, self._decoupled = model, version, inputs, decoupled
        self._channel: Any = None
        self._stream: Any = None
        self._awaits_final_response = False

    def open(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        _run(self._open(), timeout_s)

    def send(self, route: str | None, body: bytes) -> None:
        _run(self._send(self._as_tensors(json.loads(body))), self._timeout_s)

    def read(self, timeout_s: float) -> bytes:
        event = _run(self._next_event(), timeout_s)
        return f"data: {json.dumps(event)}\n\n".encode() if event else b""

    def close(self) -> None:
        _run(self._close(), None)

    async def _open(self) -> None:
        tls = tls_context("h2") if self._url.scheme in ("grpcs", "https") else None
        self._channel = Channel(self._url.hostname, self._url.port or (443 if tls else 8001), ssl=tls)
        await self._channel.__connect__()

    async def _send(self, message: Any) -> None:
        metadata = {name: value for name, value in credentials(self._url).items() if not _NOT_METADATA.fullmatch(name)}
        method, kind, reply = "ModelInfer", Cardinality.UNARY_UNARY, "Response"
        if self._decoupled:
            method, kind, reply = "ModelStreamInfer", Cardinality.STREAM_STREAM, "StreamResponse"
        path = f"/inference.GRPCInferenceService/{method}"
        self._stream = self._channel.request(path, kind, type(message), _message_types()[reply], metadata=metadata)
        await self._stream.__aenter__()
        await self._stream.send_message(message, end=True)

    async def _next_event(self) -> dict[str, Any] | None:
        while (reply := await self._stream.recv_message()) is not None:
            if self._decoupled and reply.error:  # the call itself would still end with the status OK
                return {"error": reply.error.decode(errors="replace")}
            response = reply.response if self._decoupled else reply
            flags = [entry.value.bool for entry in response.parameters if entry.key == "triton_final_response"]
            self._awaits_final_response = self._decoupled and flags == [False]
            if event := _outputs_of(response):
                return event
        await self._stream.recv_trailing_metadata()
        if self._awaits_final_response:
            raise Problem("truncated", "the call ended before its final response")
        return None

    async def _close(self) -> None:
        with suppress(Exception):  # the call may have ended already, or never begun
            await self._stream.cancel()
        if self._channel:
            self._channel.close()

    def _as_tensors(self, body: dict[str, Any]) -> Any:
        message = _message_types()["Request"](model=self._model, version=self._version)
        body.update(body.pop("parameters", {}))
        if self._decoupled:
            body["triton_enable_empty_final_response"] = True
        for name, value in body.items():
            if name not in self._inputs:
                message.parameters.add(key=name, value={type(value).__name__: value})
                continue
            datatype, declared = self._inputs[name]
            values = value if isinstance(value, list) else [value]
            shape = [abs(size) for size in declared]
            if free := [place for place, size in enumerate(declared) if size == -1]:
                shape[free[-1]] = len(values) // (math.prod(shape) or 1)
            message.inputs.add(name=name, datatype=datatype, shape=shape)
            if datatype == "BYTES":
                texts = [text.encode(errors="surrogatepass") for text in values]
                message.contents.append(b"".join(struct.pack("<I", len(text)) + text for text in texts))
            else:
                message.contents.append(struct.pack(f"<{len(values)}{STRUCT_CODES[datatype]}", *values))
        return message


def _outputs_of(response: Any) -> dict[str, Any]:
    """Return the first element of each output tensor."""
    outputs = {}
    for place, output in enumerate(response.outputs):
        raw = response.contents[place]
        if raw and output.datatype == "BYTES":
            outputs[output.name] = raw[4 : 4 + struct.unpack_from("<I", raw)[0]].decode(errors="replace")
        elif raw and output.datatype in STRUCT_CODES:
            outputs[output.name] = struct.unpack_from(f"<{STRUCT_CODES[output.datatype]}", raw)[0]
    return outputs


@lru_cache
def _message_types() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="repro.proto")
    for name, fields in _PROTO.items():
        message: Any = file.message_type.add(name=name)
        for kind, star, field_name, number in re.findall(r"(\w+)(\*?) (\w+) (\d+)", fields):
            typed = {"type": f"TYPE_{kind.upper()}"} if kind.islower() else {"type_name": kind}
            label = "LABEL_REPEATED" if star else "LABEL_OPTIONAL"
            message.field.add(name=field_name, number=int(number), label=label, **typed)
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


def _run(step: Coroutine[Any, Any, Any], timeout_s: float | None) -> Any:
    """Run one step of a call on the event loop's thread, and wait for its result."""
    try:
        return asyncio.run_coroutine_threadsafe(_with_problems(step, timeout_s), _event_loop()).result()
    except (DecodeError, AssertionError, IndexError, struct.error) as error:
        raise Problem("malformed", f"the reply cannot be read as Triton's gRPC: {error!r}") from None


async def _with_problems(step: Coroutine[Any, Any, Any], timeout_s: float | None) -> Any:
    try:
        return await asyncio.wait_for(step, timeout_s)
    except asyncio.TimeoutError:  # noqa: UP041 (before Python 3.11, it is not a TimeoutError)
        raise Problem("hang", "timed out waiting for the answer") from None
    except GRPCError as error:
        raise Problem("error", error.message or f"gRPC status {error.status.name}") from None
    except (OSError, ProtocolError, StreamTerminatedError) as error:
        raise connection_problem(error) from None


@lru_cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
