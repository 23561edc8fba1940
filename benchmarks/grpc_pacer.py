"""Usage: python -m benchmarks.grpc_pacer PORT TTFT_MS GAP_MS. What pacer.c is to chat, for Triton's gRPC."""

import asyncio
import random
import signal
import struct
import sys
from collections import deque
from collections.abc import Iterator
from time import monotonic
from typing import Any, NamedTuple

import uvloop
from grpclib.const import Cardinality, Handler
from grpclib.server import Server, Stream
from hyperframe.frame import DataFrame

from loadgen.sim.grpc.schema import MESSAGES, read_body, shape_of, write_response

_LIFETIME_S = 600  # it ends by itself if the benchmark is killed
_BACKLOG = 4096
_TICK_S = 0.001
_INPUTS = {"text_input": "BYTES", "max_tokens": "INT32", "min_tokens": "INT32", "stream": "BOOL"}
_WORDS = "one day my old friend came home and told us how he had seen far more than we ever did on that long road"
_PAGES = {
    "ServerMetadata": MESSAGES["ServerMetadata"](name="pacer"),
    "RepositoryIndex": MESSAGES["RepositoryIndex"](models=[{"name": "m", "state": "READY"}]),
    "ModelMetadata": MESSAGES["ModelMetadata"](
        inputs=[{"name": name, "datatype": kind, "shape": shape_of("m", name)} for name, kind in _INPUTS.items()]
    ),
}


def _reply(text: str | None) -> Any:
    """With the parameters that a real ensemble puts on every token."""
    event = {"model_name": "m", "model_version": "1"} | ({"text_output": text} if text else {})
    response = write_response(event, final=not text)
    for name in ("sequence_id", "sequence_start", "sequence_end"):
        response.parameters.add(key=name, value={"bool_param": False})
    return MESSAGES["StreamResponse"](infer_response=response)


def _framed(message: Any) -> bytes:
    return struct.pack(">?I", False, message.ByteSize()) + message.SerializeToString()


class _Due(NamedTuple):
    at: float
    frames: Iterator[bytes]
    transport: asyncio.Transport
    ended: asyncio.Future[None]


class Pacer:
    def __init__(self, ttft_s: float, gap_s: float) -> None:
        self._ttft_s = ttft_s
        self._gap_s = gap_s
        self._tokens = [_framed(_reply(f" {word}")) for word in _WORDS.split()]
        # Every wait in one queue is equally long, so each stays in order.
        self._firsts: deque[_Due] = deque()
        self._laters: deque[_Due] = deque()

    async def keep_time(self) -> None:
        """As pacer.c does: every millisecond, one write for each token that is due. grpclib could not keep up."""
        while True:
            await asyncio.sleep(_TICK_S)
            now = monotonic()
            for queue in (self._firsts, self._laters):
                while queue and queue[0].at <= now:
                    self._write(queue.popleft())

    def _write(self, due: _Due) -> None:
        if due.ended.done():  # its client has left
            return
        if frame := next(due.frames, None):
            due.transport.write(frame)
            self._laters.append(due._replace(at=due.at + self._gap_s))
        else:
            due.ended.set_result(None)

    def __mapping__(self) -> dict[str, Handler]:
        handlers = {method: _page(reply) for method, reply in _PAGES.items()}
        kinds = MESSAGES["Request"], MESSAGES["StreamResponse"]
        handlers["ModelStreamInfer"] = Handler(self._generate, Cardinality.STREAM_STREAM, *kinds)
        return {f"/inference.GRPCInferenceService/{method}": handler for method, handler in handlers.items()}

    async def _generate(self, call: Stream[Any, Any]) -> None:
        count = read_body(await call.recv_message(), list(_INPUTS))["max_tokens"]
        due = monotonic() + self._ttft_s
        await call.send_initial_metadata()
        frames = {data: DataFrame(call._stream.id, data=data).serialize() for data in self._tokens}
        answer = [frames[data] for data in random.Random(0).choices(self._tokens, k=count)]
        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._firsts.append(_Due(due, iter(answer), call._stream._transport, ended))
        await ended
        await call.send_message(_reply(None))


def _page(reply: Any) -> Handler:
    async def answer(call: Stream[Any, Any]) -> None:
        await call.recv_message()
        await call.send_message(reply)

    return Handler(answer, Cardinality.UNARY_UNARY, MESSAGES["ModelRequest"], type(reply))


async def main(port: int, ttft_ms: float, gap_ms: float) -> None:
    signal.alarm(_LIFETIME_S)
    pacer = Pacer(ttft_ms / 1000, gap_ms / 1000)
    await Server([pacer]).start("127.0.0.1", port, backlog=_BACKLOG)
    await pacer.keep_time()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), *map(float, sys.argv[2:])))
