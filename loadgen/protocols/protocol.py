"""What the rest of loadgen may ask of a wire format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from loadgen.model.endpoint import Dialect
from loadgen.model.format import Json
from loadgen.model.record import Record
from loadgen.model.request import Request
from loadgen.protocols.answer import Answer
from loadgen.protocols.discovery import Discovery, Pages, Route


class Protocol(ABC):
    name: str  # for --api, and in stored files
    family: str  # the protocols of one family are served side by side, and found by the same pages
    example_path: str
    prompt_field: str  # a body that has this field was written for this protocol
    limit_fields: tuple[str, ...]  # those that may cap the answer, the strongest first
    minimum_fields: tuple[str, ...]
    logprob_fields: Json = {}  # those that ask for each token's likeliest rivals
    has_roles = False  # a prompt is a list of messages
    gives_finish_reason = True
    streams_by_route = False  # the route decides whether the answer streams, whatever the body says

    @abstractmethod
    def read_path(self, path: str) -> Route | None:
        """What the path of a pasted URL means, if it could be one of this protocol's."""

    @abstractmethod
    async def is_served(self, pages: Pages, route: Route) -> bool:
        """For a server whose protocol nobody named."""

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
