"""What is sent."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from loadgen.model.format import Json

# What is sent.


# A request's index is `block * BLOCK + position`. Each trial has its own block, so its prompts are new,
# while lengths follow the position alone, so a level that is tried again gets the same mix.
BLOCK = 10**9

# The kinds that loadgen gives a meaning. A profile names its own.
CONTROL = "control"  # a minimal request, in preflight or as a probe
RULER = "ruler"  # sent only to be counted, so its `input_tokens` are its words
BODY = "body"  # the user's own bytes
CANARY = "canary"  # its answer on the idle server is known
PLAIN = "plain"  # its text has been replaced by filler
CANARY_EVERY = 16  # requests: few enough to leave the load as it is
INPUT = "input"  # the role of each message of a batch for embeddings
CANARY_INPUTS = 2  # in a canary for batched embeddings: enough to show vectors that change places
CANARY_TURN = -1  # a canary has the index of the request that it follows


class NextTurn(Struct):
    """What the user says next in a conversation."""

    text: str
    input_tokens: int
    output_tokens: int
    delay_s: float = 0.0
    ask: str = ""  # ends the text, unless that is sent as the results of tool calls


class Request(Struct, kw_only=True):
    """One request: `messages` and `params` until it is encoded, then `body`."""

    index: int
    kind: str = "default"
    varied: str | None = None  # the `key=value` pairs that were drawn for it
    turn: int = 0
    messages: list[Json] = []
    params: Json = {}
    body: bytes | None = None
    stream: bool | None = None
    input_tokens: int = 0
    output_tokens: int | None = None
    forced: bool = False  # the answer should reach output_tokens
    own_text: bool = False  # the user's text, so input_tokens is an estimate
    own_fields: bool = False  # the user's tools and other fields, which may stay when the prompt is filler
    estimated: bool = False  # loadgen's own, with tools, images or turns that make input_tokens an estimate
    fits: bool = False  # estimate or not, preflight has measured that it fits the window
    tool_tokens: int = 0  # the part of input_tokens that a profile's tools take
    image_tokens: int = 0
    clipped: bool = False
    api: str | None = None  # another protocol of the same family than the run's
    read_pause_s: float | None = None  # its client stops reading for this long once the answer has begun
    hang_up_tokens: int | None = None
    hang_up_s: float | None = None
    follow_ups: list[NextTurn] = []
    at: float = 0.0  # seconds into a timed trial
    ceiling: int | None = None  # in a timed trial, wait while this many are in flight
    waits: bool = False  # it opens a wave: all before it end first, and later times count from then

    @property
    def answer_tokens(self) -> int:
        """The answer's limit, or 0 where it has none."""
        return self.output_tokens or 0

    @property
    def tokens(self) -> int:
        """What it takes of the context window."""
        return self.input_tokens + self.answer_tokens

    @property
    def has_own_prompt(self) -> bool:
        """The user's, from a file of data or in a body that is sent as it is."""
        return self.own_text or self.kind == BODY


class Skipped(Struct):
    """Something that was asked for and not sent."""

    reason: str  # bad_row, empty_row, too_long or cap
    detail: str = ""


class Source(Protocol):
    """Requests as a pure function of their index."""

    def requests(self, first: int, part: int, parts: int) -> Iterator[Request | Skipped]:
        """Every `parts`th request from index `first + part` on."""
        ...


# Requests in waves. Each wave starts when the one before it has ended, and has its own time zero.


def has_waves(requests: Iterable[Request]) -> bool:
    return any(request.waits for request in requests)


def waves_of(requests: Iterable[Request]) -> list[list[Request]]:
    waves: list[list[Request]] = []
    for request in requests:
        if request.waits or not waves:
            waves.append([])
        waves[-1].append(request)
    return waves


def joined(waves: Iterable[Iterable[Request]]) -> list[Request]:
    """One after another. Whichever request now opens a later wave is the one that waits."""
    requests: list[Request] = []
    for wave in waves:
        for place, request in enumerate(wave):
            requests.append(replace(request, waits=place == 0 and bool(requests)))
    return requests


def in_order(requests: Iterable[Request]) -> list[Request]:
    """As they leave: wave by wave, and by their times within each."""
    return joined(sorted(wave, key=lambda request: request.at) for wave in waves_of(requests))
