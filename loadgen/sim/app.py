"""The ASGI application: it routes a request, and follows it until it is answered or its client leaves."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from loadgen.sim.answer import Answer
from loadgen.sim.apis import APIS
from loadgen.sim.apis.base import Api, Call
from loadgen.sim.apis.messages import MESSAGES_PATH
from loadgen.sim.apis.openai import MODELS_PATH, TOKENIZE_PATH, OpenAi, tokenize
from loadgen.sim.asgi import Message, Receive, Request, Response, Send, read_request
from loadgen.sim.barrier import Barrier
from loadgen.sim.config import Config
from loadgen.sim.engine import Engine
from loadgen.sim.framing import EVENTS
from loadgen.sim.generation import Refusal
from loadgen.sim.pages import HEALTH_PATH, send_page

_ANTHROPIC_PATHS = (MESSAGES_PATH, MODELS_PATH)  # its clients send the key in a header of their own


class App:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._engine = Engine(config)
        self._log: TextIO | None = None
        if config.log:
            self._log = config.log.open("a", buffering=1)
        self.barrier: Barrier | None = None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        request = await read_request(scope, receive)
        if request is None:
            return
        if self.barrier:
            self.barrier.forget(request.peer)
        api = _generating_api(request)
        response = Response(send, keep_alive=self.barrier is None, framing=api.framing if api else EVENTS)
        if not self._is_authorised(request):
            await response.send_json(401, {"error": {"message": "Incorrect API key provided.", "code": 401}})
        elif request.path == TOKENIZE_PATH and request.method == "POST":
            await self._tokenize(request, response)
        elif api is None:
            await send_page(request.path, response, self._config, self._engine.state)
        else:
            self._record(request)
            await self._generate(api, request, response, receive)

    def _is_authorised(self, request: Request) -> bool:
        key = self._config.api_key
        if not key or request.path == HEALTH_PATH:
            return True
        if request.path in _ANTHROPIC_PATHS and request.headers.get(b"x-api-key") == key.encode():
            return True
        return request.headers.get(b"authorization") == f"Bearer {key}".encode()

    def _record(self, request: Request) -> None:
        if self._log:
            line = {"time": time.time(), "path": request.path, "body": request.body.decode(errors="replace")}
            print(json.dumps(line), file=self._log)

    async def _tokenize(self, request: Request, response: Response) -> None:
        try:
            with _refusing_bad_shapes():
                counted = tokenize(request.body, self._config)
        except Refusal as refusal:
            await response.send_json(*OpenAi().error(refusal))
        else:
            await response.send_json(200, counted)

    async def _generate(self, api: Api, request: Request, response: Response, receive: Receive) -> None:
        try:
            with _refusing_bad_shapes():
                call = api.read(request.path, request.body, self._config)
            call.generation.route = request.path
            call.generation.streamed = call.incremental
            self._engine.admit(call.generation)
        except Refusal as refusal:
            error = api.error(refusal)
            await response.send_json(error.status, error.body)
            return
        answering = asyncio.ensure_future(self._answer(api, call, response))
        leaving = asyncio.ensure_future(receive())  # after the body, the only message is a disconnect
        await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        leaving.cancel()
        if answering.done():
            self._engine.release(call.generation)
            answering.result()
        else:
            self._engine.hang_up(call.generation)
            answering.cancel()

    async def _answer(self, api: Api, call: Call, response: Response) -> None:
        if self.barrier:
            await self.barrier.hold()
        async with self._engine.slot:
            await Answer(self._engine, api, call, response).send()


def _generating_api(request: Request) -> Api | None:
    if request.method != "POST":
        return None
    for api in APIS:
        if api.generates_at(request.path):
            return api
    return None


@contextmanager
def _refusing_bad_shapes() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise Refusal(400, f"cannot read the request: {error!r}") from None
