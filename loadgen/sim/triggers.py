"""When a planted bug strikes. A trigger returns the engine's own words for why it holds, or None."""

import json
import random
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from loadgen.sim.generation import Generation
from loadgen.sim.state import State


class Moment(Enum):
    """When a bug's triggers are looked at. A bug that names several takes the first of these."""

    STARTUP = auto()
    HANG_UP = auto()
    ARRIVAL = auto()


class Argument(NamedTuple):
    """What follows a trigger's `=`: a field's name, or numbers."""

    name: str = ""
    numbers: tuple[float, ...] = ()

    @property
    def number(self) -> float:
        return self.numbers[0]


class Trigger(NamedTuple):
    form: str  # how its argument is written
    reason: Callable[[State, Generation, Argument], str | None]
    moment: Moment = Moment.ARRIVAL
    blames_client: bool = False  # its errors are 400s


NO_ARGUMENT = ""
FIELD_NAME = "NAME"


def _in_flight(state: State, generation: Generation, limit: Argument) -> str | None:
    if len(state.active) > limit.number:
        return f"out of memory with {len(state.active)} sequences in the batch"
    return None


def _tokens(state: State, generation: Generation, limit: Argument) -> str | None:
    if state.prompt_tokens > limit.number:
        return f"{state.prompt_tokens} tokens exceed max_num_tokens ({limit.number:.0f})"
    return None


def _pair(state: State, generation: Generation, limits: Argument) -> str | None:
    """A long prompt is held to the room that a neighbour's answer leaves, though each fits by itself."""
    prompt_limit, answer_limit = limits.numbers
    for other in state.neighbours(generation):
        for long, greedy in ((generation, other), (other, generation)):
            if long.prompt_tokens > prompt_limit and greedy.max_tokens > answer_limit:
                room = state.window - greedy.max_tokens
                return f"Prompt length ({long.prompt_tokens}) exceeds maximum input length ({room})"
    return None


def _prompt(state: State, generation: Generation, limit: Argument) -> str | None:
    if generation.prompt_tokens > limit.number:
        return f"the attention kernel cannot take {generation.prompt_tokens} tokens"
    return None


def _band(state: State, generation: Generation, limits: Argument) -> str | None:
    low, high = limits.numbers
    if low <= generation.prompt_tokens <= high:
        return f"no kernel was compiled for {generation.prompt_tokens} tokens"
    return None


def _every(state: State, generation: Generation, nth: Argument) -> str | None:
    if nth.number and state.admitted % nth.number == 0:
        return "the request was given a slot that is out of order"
    return None


def _work(state: State, generation: Generation, limit: Argument) -> str | None:
    if state.admitted > limit.number:
        return "no free blocks are left in the pool"
    return None


def _time(state: State, generation: Generation, seconds: Argument) -> str | None:
    if state.age() > seconds.number:
        return "the scheduler's clock overflowed"
    return None


def _until(state: State, generation: Generation, seconds: Argument) -> str | None:
    if state.age() < seconds.number:
        return "the engine is rebalancing"
    return None


def _chance(state: State, generation: Generation, probability: Argument) -> str | None:
    if random.random() < probability.number:
        return "an illegal memory access was encountered"
    return None


def _prefix_hits(state: State, generation: Generation, limit: Argument) -> str | None:
    if state.cache.hits > limit.number:
        return "a reused KV block has a negative reference count"
    return None


def _evictions(state: State, generation: Generation, limit: Argument) -> str | None:
    if state.cache.evictions > limit.number:
        return "an evicted KV block is still referenced"
    return None


def _cancel(state: State, generation: Generation, nth: Argument) -> str | None:
    if state.hang_ups >= nth.number:
        return "a response was sent for a request that had been freed"
    return None


def _turns(state: State, generation: Generation, limit: Argument) -> str | None:
    if generation.turns > limit.number:
        return "the conversation's history does not match its cache"
    return None


def _param(state: State, generation: Generation, field: Argument) -> str | None:
    if field.name in generation.fields:
        return f"the sampler cannot handle {field.name}"
    return None


def _mixed(state: State, generation: Generation, field: Argument) -> str | None:
    values = {json.dumps(other.fields.get(field.name)) for other in state.active}
    if len(values) > 1:
        return f"requests in one batch disagree on {field.name}"
    return None


def _always(state: State, generation: Generation, _: Argument) -> str:
    return "in-flight batching is off, so the request cannot be scheduled"


def _startup(state: State, generation: Generation, _: Argument) -> str:
    return "the engine does not support this configuration"


TRIGGERS = {
    "in-flight": Trigger("N", _in_flight),
    "tokens": Trigger("N", _tokens),
    "pair": Trigger("IN+OUT", _pair, blames_client=True),
    "prompt": Trigger("N", _prompt),
    "band": Trigger("LOW+HIGH", _band),
    "every": Trigger("N", _every),
    "work": Trigger("N", _work),
    "time": Trigger("SECONDS", _time),
    "until": Trigger("SECONDS", _until),
    "chance": Trigger("P", _chance),
    "prefix-hits": Trigger("N", _prefix_hits),
    "evictions": Trigger("N", _evictions),
    "cancel": Trigger("N", _cancel, Moment.HANG_UP),
    "turns": Trigger("N", _turns),
    "param": Trigger(FIELD_NAME, _param),
    "mixed": Trigger(FIELD_NAME, _mixed),
    "always": Trigger(NO_ARGUMENT, _always),
    "startup": Trigger(NO_ARGUMENT, _startup, Moment.STARTUP),
}
