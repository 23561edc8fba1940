"""Requests that were sent before, as a source."""

import json
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice

import msgspec
from msgspec.structs import replace

from loadgen.model.endpoint import Calibration
from loadgen.model.record import Record
from loadgen.model.request import CANARY_EVERY, NextTurn, Request, Source
from loadgen.model.trial import ThinkTime
from loadgen.protocols.answer import Choice
from loadgen.workload.prompts import FILLER
from loadgen.workload.synthetic import Conversation


@dataclass(frozen=True)
class Script:
    """Requests that carry their own bodies and times."""

    calls: tuple[Request, ...]

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request]:
        return (replace(self.calls[place], index=first + place) for place in range(part, len(self.calls), parts))


@dataclass(frozen=True)
class Stretch:
    """What the journal keeps of one stretch of load: by position, when each request left and its last turn."""

    first_index: int
    ceiling: int | None
    thinks: bool = False
    starts: "array[float]" = field(default_factory=lambda: array("d"))  # infinite where none was sent
    turns: "array[int]" = field(default_factory=lambda: array("H"))

    def sent_times(self) -> Iterator[float]:
        return filter(math.isfinite, self.starts)


@dataclass(frozen=True)
class Rebuilt:
    """A run's requests are a function of its workload, seed and indexes, so the journal needs no bodies."""

    source: Source
    stretches: list[Stretch]
    overrun: int  # further requests after the last, at the same pace
    think: ThinkTime | None = None
    seed: int = 0

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request]:
        for stretch in self.stretches:
            made = only_requests(self.source, stretch.first_index)
            for start, turns, request in zip(stretch.starts, stretch.turns, made, strict=False):
                if start < math.inf:
                    follow_ups = self._paused(request) if stretch.thinks else request.follow_ups
                    yield replace(request, at=start, ceiling=stretch.ceiling, follow_ups=follow_ups[:turns])
        end = max(stretch.sent_times())
        gap = (end - min(stretch.starts)) / len(stretch.starts)
        for number, request in enumerate(islice(made, self.overrun), 1):
            yield replace(request, at=end + number * gap, ceiling=stretch.ceiling)

    def _paused(self, request: Request) -> list[NextTurn]:
        """Its later turns, after the pauses that its user made."""
        if not self.think:
            return request.follow_ups
        return [
            replace(follow_up, delay_s=follow_up.delay_s or self.think.pause(self.seed, request.index, turn))
            for turn, follow_up in enumerate(request.follow_ups, 1)
        ]


@dataclass(frozen=True)
class Retimed:
    """Starts at zero, plays `speed` times faster, caps idle gaps, and can ask for another model."""

    source: Source
    speed: float
    max_gap: float
    old_model: str | None
    new_model: str | None

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request]:
        at = 0.0
        latest = None
        for request in only_requests(self.source, first):
            if latest is None:
                latest = request.at
            elif request.waits:  # its wave has a time zero of its own
                at = latest = 0.0
            if request.at > latest:
                at += min((request.at - latest) / self.speed, self.max_gap)
                latest = request.at
            yield self._renamed(replace(request, at=at))

    def _renamed(self, request: Request) -> Request:
        if self.old_model == self.new_model or not request.body:
            return request
        fields = json.loads(request.body)
        if "model" not in fields or fields["model"] != self.old_model:  # an adapter keeps its name
            return request
        return replace(request, body=msgspec.json.encode(fields | {"model": self.new_model}))


@dataclass(frozen=True)
class WithCanaries:
    """A run's canaries are no part of its workload, so they are mixed in again, and all come once more at the end."""

    source: Source
    canaries: tuple[Request, ...]

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request]:
        turns = cycle(self.canaries)
        for place, request in enumerate(only_requests(self.source, first), 1):
            yield request
            if place % CANARY_EVERY == 0:
                yield replace(next(turns), index=request.index, at=request.at, ceiling=request.ceiling)
        for later, canary in enumerate(self.canaries, 1):
            yield replace(canary, index=request.index + later, at=request.at, ceiling=request.ceiling)


def every_turn(first: Request, idle: Calibration) -> Iterator[Request]:
    """A conversation as requests that stand alone. The journal keeps no answers, so filler takes their place."""
    conversation = Conversation(first, idle)
    request = first
    for follow_up in first.follow_ups:
        yield replace(request, follow_ups=[])
        tokens = request.answer_tokens
        end = request.at + idle.idle_ttft_s + tokens * idle.idle_tpot_s
        record = Record(index=request.index, start_s=request.at, end_s=end, outcome="ok", output_tokens=tokens)
        answer = Choice()
        answer.text += (FILLER * int(tokens / idle.tokens_per_word)).strip().encode()
        request = replace(conversation.next_turn(follow_up, answer, record), at=end + follow_up.delay_s)
    yield replace(request, follow_ups=[])


def only_requests(source: Source, first: int) -> Iterator[Request]:
    return (item for item in source.requests(first, 0, 1) if isinstance(item, Request))
