"""Carries one generation from the engine to the client."""

from collections.abc import Sequence

from loadgen.sim.apis.base import Api, Call, Event
from loadgen.sim.asgi import Response
from loadgen.sim.engine import Engine
from loadgen.sim.generation import Cut, Refusal


class Answer:
    """It leaves the batch before the client can see its end, or the client's next request would be one too many."""

    def __init__(self, engine: Engine, api: Api, call: Call, response: Response) -> None:
        self._engine = engine
        self._api = api
        self._call = call
        self._response = response

    async def send(self) -> None:
        try:
            await self._generate()
        except Refusal as refusal:
            await self._fail(refusal)
        except Cut as cut:
            await self._break_off(cut)

    async def _generate(self) -> None:
        call = self._call
        async for steps in self._engine.generate(call.generation):
            if call.incremental and (events := self._tokens_of(steps)):
                await self._send_events(events)
        await self._finish(call.ending())

    def _tokens_of(self, steps: range) -> list[Event]:
        """The choices take turns."""
        choices = self._call.generation.choices
        return [
            event
            for step in steps
            for index, choice in enumerate(choices)
            if step < len(choice.tokens)
            for event in self._call.token(index, step)
        ]

    async def _send_events(self, events: Sequence[Event], last: bool = False) -> None:
        await self._response.send_events(events, last, ping=self._call.generation.manner.pings)

    async def _fail(self, refusal: Refusal) -> None:
        error = self._api.error(refusal)
        self._engine.release(self._call.generation)
        if self._response.started:
            await self._send_events([error.body], last=True)
        else:
            await self._response.send_json(error.status, error.body)

    async def _break_off(self, cut: Cut) -> None:
        if not cut.cleanly:
            await self._response.abandon()
        elif self._call.incremental:
            await self._finish([])
        else:
            await self._finish(self._call.unfinished())

    async def _finish(self, events: Sequence[Event]) -> None:
        self._engine.release(self._call.generation)
        if self._call.stream:
            await self._send_events(events, last=True)
        elif events:
            await self._response.send_json(200, events[0])
        else:
            await self._response.send_json(200, {"choices": []})
