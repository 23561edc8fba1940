"""What an API must provide. It turns bytes into a generation and tokens into events, and does no I/O."""

import zlib
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from loadgen.sim.config import Config
from loadgen.sim.framing import EVENTS
from loadgen.sim.generation import Flaw, Generation, Refusal
from loadgen.sim.language import Token

Json = dict[str, Any]
Event = Json | list[Json] | str  # a string goes out as it is
Page = Json | list[Json]

MODEL = "sim"
DEFAULT_MAX_TOKENS = 16  # as in OpenAI's completions
_ADAPTER_PREFIX = "lora"  # any model so named is served too
_TOKEN_IDS = 50_000


class ErrorReply(NamedTuple):
    status: int
    body: Json


class Call(ABC):
    """One request, and the wording of its answer."""

    def __init__(self, generation: Generation, stream: bool) -> None:
        self.generation = generation
        self.stream = stream  # the response is a stream of events
        self.incremental = stream  # each token is an event; a stream can also carry the whole answer in one

    @abstractmethod
    def token(self, index: int, step: int) -> list[Event]:
        """The events for one token of one choice."""

    @abstractmethod
    def ending(self) -> list[Event]:
        """The last events. They hold the whole answer, unless it went out token by token."""

    @abstractmethod
    def unfinished(self) -> list[Event]:
        """All that was made of an answer that a bug has cut off, with nothing to mark an end."""


class Api(ABC):
    paths: tuple[str, ...] = ()
    framing = EVENTS

    def generates_at(self, path: str) -> bool:
        """Whether a POST to this path is its request for a generation."""
        return path in self.paths

    @abstractmethod
    def read(self, path: str, body: bytes, config: Config) -> Call:
        """Raises a Refusal, or whatever a body of the wrong shape causes."""

    def error(self, refusal: Refusal) -> ErrorReply:
        """Its body is also the last event of a stream that fails."""
        return ErrorReply(refusal.status, {"error": {"message": refusal.message, "code": refusal.status}})

    def page(self, path: str, config: Config) -> Page | None:
        """Its other routes, such as a list of models."""
        return None


def serves(model: object, config: Config) -> bool:
    return model in (MODEL, *config.adapters) or str(model).startswith(_ADAPTER_PREFIX)


def check_model(body: Json, config: Config) -> None:
    model = body.get("model", MODEL)
    if not serves(model, config):
        raise Refusal(404, f"The model `{model}` does not exist.")


def new_generation(text: object, max_tokens: object, fields: Json, template_tokens: int = 0) -> Generation:
    # Not isinstance, which would take `true` for a number.
    if not isinstance(text, str) or type(max_tokens) is not int or max_tokens < 1:
        raise Refusal(400, "a request needs a text prompt and a positive integer max_tokens")
    words = text.split()
    return Generation(words, len(words) + template_tokens, max_tokens, fields)


def text_of(tokens: list[Token]) -> str:
    return "".join([token.text for token in tokens])


def token_id(word: str) -> int:
    return zlib.crc32(word.encode(errors="replace")) % _TOKEN_IDS


def logprobs_of(generation: Generation, tokens: list[Token]) -> list[Json]:
    """In the shape that most APIs share. There are none unless they were asked for, or if a bug has lost them."""
    rivals = generation.wishes.top_logprobs
    if rivals is None or Flaw.LOGPROBS in generation.flaws:
        return []
    steps = []
    for token in tokens:
        top = [{"token": text, "logprob": logprob} for text, logprob in token.rivals(rivals)]
        steps.append({"token": token.text, "logprob": token.logprob, "top_logprobs": top})
    return steps
