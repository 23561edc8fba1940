"""What an API must provide. It turns bytes into a generation and tokens into events, and does no I/O."""

from typing import Any, NamedTuple, Protocol

from loadgen.sim.config import Config
from loadgen.sim.generation import Generation, Refusal

Json = dict[str, Any]
Event = Json | str  # a string goes out as it is
Page = Json | list[Json]

DEFAULT_MAX_TOKENS = 16  # as in OpenAI's completions


class ErrorReply(NamedTuple):
    status: int
    body: Json


class Call(Protocol):
    """One request, and the wording of its answer."""

    generation: Generation
    stream: bool  # the response is a stream of events
    incremental: bool  # each token is an event; a stream can also carry the whole answer in one

    def part(self, index: int, start: int, end: int) -> Json:
        """An event with these tokens of one choice."""

    def ending(self) -> list[Event]:
        """The last events. They hold the whole answer, unless it went out token by token."""


class Api(Protocol):
    def generates_at(self, path: str) -> bool:
        """Whether a POST to this path is its request for a generation."""

    def read(self, path: str, body: bytes, config: Config) -> Call:
        """Raises a Refusal, or whatever a body of the wrong shape causes."""

    def error(self, refusal: Refusal) -> ErrorReply: ...

    def page(self, path: str, config: Config) -> Page | None:
        """Its other routes, such as a list of models."""


def new_generation(text: object, max_tokens: object, fields: Json, template_tokens: int = 0) -> Generation:
    # Not isinstance, which would take `true` for a number.
    if not isinstance(text, str) or type(max_tokens) is not int or max_tokens < 1:
        raise Refusal(400, "a request needs a text prompt and a positive integer max_tokens")
    words = text.split()
    return Generation(words, len(words) + template_tokens, max_tokens, fields)
