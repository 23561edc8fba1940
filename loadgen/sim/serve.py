"""The simulator as an ASGI application on uvicorn."""

import asyncio
import json
import re
import resource
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import uvicorn

from loadgen.sim.apis import MODEL, TRITON_MODELS, Json, OpenAi, Triton, triton_page
from loadgen.sim.engine import Config, Cut, Engine, Refusal

Receive = Callable[[], Awaitable[Json]]
Send = Callable[[Json], Awaitable[None]]
_GENERATE = re.compile(r"/v2/models/([^/]+)(?:/versions/1)?/generate(_stream)?")


async def _reply(send: Send, status: int, content: Any, kind: bytes = b"application/json") -> None:
    body = content.encode() if isinstance(content, str) else json.dumps(content).encode()
    headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


class App:
    def __init__(self, config: Config) -> None:
        self._config, self._engine = config, Engine(config)
        self._log = config.log.open("a", buffering=1) if config.log else None

    async def __call__(self, scope: Json, receive: Receive, send: Send) -> None:
        body, more = b"", True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return
            body, more = body + message.get("body", b""), message.get("more_body", False)
        path, key = scope["path"], self._config.api_key
        if key and path != "/health" and dict(scope["headers"]).get(b"authorization") != f"Bearer {key}".encode():
            return await _reply(send, 401, {"error": {"message": "Incorrect API key provided.", "code": 401}})
        triton = _GENERATE.fullmatch(path)
        if scope["method"] != "POST" or not (triton or path in ("/v1/chat/completions", "/v1/completions")):
            return await self._page(path, send)
        if self._log:
            print(
                json.dumps({"time": time.time(), "path": path, "body": body.decode(errors="replace")}), file=self._log
            )
        try:
            if triton and triton[1] not in TRITON_MODELS:
                raise Refusal(404, f"Request for unknown model: '{triton[1]}' is not found")
            try:
                fields = json.loads(body)
                api = Triton(triton[1], bool(triton[2]), fields) if triton else OpenAi("chat" in path, fields)
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                raise Refusal(400, f"cannot read the request: {error!r}") from None
            self._engine.admit(api.job)
        except Refusal as refusal:
            return await _reply(send, *(Triton if triton else OpenAi).error(refusal))
        answering, leaving = asyncio.ensure_future(self._answer(api, send)), asyncio.ensure_future(receive())
        await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        self._engine.release(api.job, hung_up=not answering.done())
        leaving.cancel()
        answering.cancel()
        if answering.done() and not answering.cancelled():
            answering.result()

    async def _answer(self, api: OpenAi | Triton, send: Send) -> None:
        started, whole = False, ""
        incremental = api.incremental if isinstance(api, Triton) else api.stream

        async def emit(events: list[Any], more: bool = True) -> None:
            nonlocal started
            if not more:  # before the client can see the end, or its next request would count as one too many
                self._engine.release(api.job, hung_up=False)
            if not api.stream:
                return await _reply(send, 200, events[0] if events else {"choices": []})
            if not started:
                await send(
                    {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}
                )
                started = True
            text = "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        try:
            async for tokens in self._engine.generate(api.job):
                if incremental:
                    await emit([api.token(token) for token in tokens])
                else:
                    whole += "".join(tokens)
            await emit(api.ending(None if incremental else whole), more=False)
        except Refusal as refusal:
            status, error = api.error(refusal)
            self._engine.release(api.job, hung_up=False)
            await (emit([error], more=False) if started else _reply(send, status, error))
        except Cut as cut:
            if cut.cleanly:
                await emit([api.token(whole)] if whole else [], more=False)
            elif not started:  # uvicorn drops a connection whose response was begun and not finished
                await send({"type": "http.response.start", "status": 200, "headers": []})

    async def _page(self, path: str, send: Send) -> None:
        engine = self._engine
        if path == "/metrics":
            usage = min(1.0, engine.prompt_tokens / (16 * self._config.window))
            gauges = {
                "num_requests_running": len(engine.active),
                "num_requests_waiting": 0,
                "kv_cache_usage_perc": usage,
            }
            return await _reply(
                send, 200, "".join(f"vllm:{name} {value}\n" for name, value in gauges.items()), b"text/plain"
            )
        model = {"id": MODEL, "object": "model", "owned_by": "loadgen", "max_model_len": self._config.window}
        # Like real servers, it calls itself healthy whatever has become of its engine.
        page = {"/health": {"status": "ok"}, "/v1/models": {"object": "list", "data": [model]}}.get(
            path
        ) or triton_page(path)
        await _reply(send, *((200, page) if page else (404, {"error": "Not Found"})))


def serve(port: int, config: Config, lifetime: float | None) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536 if hard == resource.RLIM_INFINITY else hard, hard))
    app = App(config)
    listener = socket.create_server(("127.0.0.1", port), backlog=4096)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"Simulator on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    if lifetime:
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGTERM))
        signal.setitimer(signal.ITIMER_REAL, lifetime)
    options = uvicorn.Config(
        app,
        log_level="critical",
        lifespan="off",
        ws="none",
        backlog=4096,
        timeout_graceful_shutdown=0,
        interface="asgi3",
    )
    uvicorn.Server(options).run([listener])
