"""The types with which a protocol asks a server about itself, and helpers that read JSON of any shape."""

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

    prefix: str  # what a gateway puts before the protocol's own path
    root: str | None = None
    model: str | None = None
    stream: bool | None = None


class Page(Protocol):
    """A small response that was read whole."""

    status: int
    body: bytearray

    def json(self) -> Any:
        """Return the decoded body, or None unless it is JSON with the status 200."""


class Pages(Protocol):
    """Fetches pages from the server for a protocol, which does no I/O itself."""

    async def needed(self, path: str) -> Page:
        """Fetch a page, and raise if the server cannot be reached."""

    async def optional(self, path: str, body: bytes | None = None) -> Page:
        """Fetch a page. Its status is 0 if there was no answer."""


class Discovery(NamedTuple):
    """What a server said about itself."""

    dialect: Dialect
    window: int | None = None
    models: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    recognised: bool = True  # the pages were this protocol's, so the port and the path are right
    guessed: bool = False  # the server has several models, and the user named none
    unlisted: bool = False  # the server's list of models lacks this one
    max_prompt: int | None = None
    loads_late: bool = False  # it loads the model for the first request, and knows the window only then


class NotReady(Exception):
    """The server is there, and says that it cannot serve yet."""


class Unauthorized(Exception):
    """The server refused the credentials."""


def words_of(page: Page) -> str:
    """Return a failed page's status and error message, in one line."""
    said = fault_in_body(bytes(page.body)).message
    return one_line(f"HTTP {page.status}: {said}".rstrip(": "))


def some_of(names: list[str] | tuple[str, ...]) -> str:
    """List the first few names, in one line."""
    shown = list(names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        shown.append("…")
    return one_line(", ".join(shown), _NAMES_WIDTH)


def field(value: Any, name: str) -> Any:
    """Return the field, or None if the value is not an object or lacks it."""
    return value.get(name) if isinstance(value, dict) else None


def objects(value: Any) -> list[Json]:
    """Return the objects in a list, or nothing if the value is not a list."""
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


def label(value: Any) -> str | None:
    """Return a server's string as one short line, or None if the value is not a string."""
    return one_line(value, _NAME_WIDTH) if isinstance(value, str) else None
