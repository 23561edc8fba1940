"""Asks the application what an HTTP client would, with no socket. So both ports have the same bugs and habits."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from loadgen.sim.apis.base import Json
from loadgen.sim.app import App
from loadgen.sim.asgi import Message, Peer
from loadgen.sim.generation import Refusal

_DATA = b"data: "


class Dropped(Exception):
    """The application left its answer unfinished."""


class Inside:
    """One request. Leaving its context before the answer's end is a hang-up."""

    def __init__(self, app: App, peer: Peer, authorization: str, path: str, body: Json | None = None) -> None:
        headers = [(b"authorization", authorization.encode())]
        self._scope = {"method": "GET" if body is None else "POST", "path": path, "headers": headers, "client": peer}
        self._app = app
        self._to_app: asyncio.Queue[Message] = asyncio.Queue()
        self._from_app: asyncio.Queue[Message] = asyncio.Queue()
        self._to_app.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

    def __enter__(self) -> "Inside":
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
