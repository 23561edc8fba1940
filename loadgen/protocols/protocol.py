"""What the rest of loadgen may ask of a wire format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from loadgen.model.endpoint import Dialect
from loadgen.model.format import Json
from loadgen.model.record import Record
from loadgen.model.request import Request
from loadgen.protocols.answer import Answer
from loadgen.protocols.discovery import Discovery, Pages, Route

Content = Literal["text", "vectors", "anything"]


class Protocol(ABC):
    name: str  # for --api, and in stored files
    family: str  # the protocols of one family are served side by side, and found by the same pages
    example_path: str
    answers_with: Content = "text"
    prompt_field = ""  # a body that has this field may have been written for this protocol
    is_usual = False  # it is meant by a body with that field, unless the URL or the user names another
    other_prompt_field = ""  # that of its second route, which takes bare text
    limit_fields: tuple[str, ...] = ()  # those that may cap the answer, the strongest first
    minimum_fields: tuple[str, ...] = ()
    chat_fields: frozenset[str] | None = None  # those of chat's that it has a place for. None is any.
    logprob_fields: Json = {}  # those that ask for each token's likeliest rivals
    has_roles = False  # a prompt is a list of messages
    gives_finish_reason = True
    streams_by_route = False  # the route decides whether the answer streams, whatever the body says
    streams_unasked = False  # a body that says nothing of it gets a stream
    root_is_route = False  # it has more than one route, and the dialect's root is the one in use
    # For scripts, which hang up by counting lines.
    event_lines = 2
    opening_events = 0  # before the first token

    @abstractmethod
    def read_path(self, path: str) -> Route | None:
        """What the path of a pasted URL means, if it could be one of this protocol's."""

    @abstractmethod
    async def discover(self, pages: Pages, route: Route, model: str | None) -> Discovery:
        """Raises `NotReady` while the server is loading."""

    @abstractmethod
    def path(self, dialect: Dialect, stream: bool) -> str:
        """Where a request goes."""

    @abstractmethod
    def build(self, request: Request, dialect: Dialect, stream: bool) -> Json:
        """The body. Fields that are None are left out."""

    @abstractmethod
    def answer(self, request: Request, dialect: Dialect) -> Answer:
        """A reader of the events that answer it."""

    async def is_served(self, pages: Pages, route: Route) -> bool:
        """For a server whose protocol nobody named."""
        return False

    def is_marked(self, body: Json) -> bool:
        """Whether more than its prompt's field says that a body is for this protocol."""
        return False

    def first_spelling(self, dialect: Dialect) -> Dialect:
        return replace(dialect, limit_field=self.limit_fields[-1])

    def for_body(self, dialect: Dialect, body: Json) -> Dialect:
        """The spelling that goes with the user's own request."""
        return dialect

    def headers(self, api_key: str | None) -> dict[str, str]:
        """Those that it needs beside a bearer token."""
        return {}

    def takes(self, name: str, dialect: Dialect) -> bool:
        """Whether `build` has a place for this field of the chat API."""
        return self.chat_fields is None or name in self.chat_fields

    def in_chat_terms(self, options: Json) -> Json:
        """What a body's options ask of the answer, as the checks know it."""
        return options

    def prompt(self, text: str) -> object:
        """The value of `prompt_field` that says `text`."""
        return text

    def greedy(self, body: Json, dialect: Dialect) -> Json:
        """The body, with its sampling switched off as far as the model allows."""
        return body | {"temperature": 0}

    def model_in(self, body: Json) -> str | None:
        model = body.get("model")
        return model if isinstance(model, str) else None

    def health_paths(self, dialect: Dialect) -> list[str]:
        return ["/health"]

    def adapted(self, dialect: Dialect, refused: Record, named: bool) -> Dialect | None:
        """Another spelling, where the refusal of a minimal request shows one. `named`: the user chose the API."""
        return None

    def richer(self, dialect: Dialect) -> Iterable[Dialect]:
        """Spellings that also count tokens or force lengths, the best first, for preflight to try."""
        return ()

    def having_read(self, dialect: Dialect, answer: Answer) -> Dialect:
        """With what this answer of the idle server shows of how to read all the others."""
        return dialect

    async def tokenize(self, pages: Pages, dialect: Dialect, text: str) -> list[int]:
        """The ids of its tokens, or none where the server has no route for that."""
        return []

    def required(self, dialect: Dialect, params: list[Json], verbatim: bool) -> Json:
        """Those of the user's fields that every request needs. Refuses what the model cannot take."""
        return {}
