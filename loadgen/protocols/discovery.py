"""What a protocol works with when it asks a server what it is. The asking itself is done for it."""

from typing import Any, NamedTuple, Protocol

from loadgen.model.endpoint import Dialect
from loadgen.model.format import Json
from loadgen.protocols.faults import fault_in_body
from loadgen.text import one_line

NOT_UP_YET = (502, 503, 504)  # from a server that is loading, or from the gateway before it
_NAMES_SHOWN = 12
_NAMES_WIDTH = 400
_NAME_WIDTH = 80


class Route(NamedTuple):
    """What the path of a URL says."""

    prefix: str  # a gateway's, before anything that the protocol knows
    root: str | None = None
    model: str | None = None
    stream: bool | None = None


class Page(Protocol):
    status: int
    body: bytearray

    def json(self) -> Any:
        """None unless it is JSON under a 200."""


class Pages(Protocol):
    async def needed(self, path: str) -> Page:
        """Raises if the server cannot be reached."""

    async def optional(self, path: str, body: bytes | None = None) -> Page:
        """Has status 0 where there was no answer."""


class Discovery(NamedTuple):
    dialect: Dialect
    window: int | None = None
    models: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    recognised: bool = True  # the pages were this protocol's, so the port and the path are right
    guessed: bool = False  # the model is one of several, and nobody named it
    unlisted: bool = False
    max_prompt: int | None = None
    loads_late: bool = False  # it loads the model for the first request, and knows the window only then


class NotReady(Exception):
    """The server is there, and says that it cannot serve yet."""


class Unauthorized(Exception):
    """The server refused the credentials."""


def words_of(page: Page) -> str:
    said = fault_in_body(bytes(page.body)).message
    return one_line(f"HTTP {page.status}: {said}".rstrip(": "))


def some_of(names: list[str] | tuple[str, ...]) -> str:
    shown = list(names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        shown.append("…")
    return one_line(", ".join(shown), _NAMES_WIDTH)


def field(value: Any, name: str) -> Any:
    """A server's page may have any shape, so nothing is taken for granted."""
    return value.get(name) if isinstance(value, dict) else None


def objects(value: Any) -> list[Json]:
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


def label(value: Any) -> str | None:
    return one_line(value, _NAME_WIDTH) if isinstance(value, str) else None
