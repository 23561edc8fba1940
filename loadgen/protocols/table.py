"""Every protocol. Nothing outside its own file knows one by name."""

from loadgen.errors import UsageError
from loadgen.model.format import Json
from loadgen.protocols.openai.chat import Chat
from loadgen.protocols.openai.completions import Completions
from loadgen.protocols.protocol import Protocol
from loadgen.protocols.triton.generate import Generate
from loadgen.text import either

# A server that is given no name is tried for each in this order.
PROTOCOLS: tuple[Protocol, ...] = (
    Chat(),
    Completions(),
    Generate(),
)
DEFAULT = PROTOCOLS[0]
NAMES = tuple(protocol.name for protocol in PROTOCOLS)
LISTED = either(NAMES)
_BY_NAME = dict(zip(NAMES, PROTOCOLS, strict=True))


def protocol_named(name: str) -> Protocol:
    if name not in _BY_NAME:
        raise UsageError(f"This loadgen does not speak the {name} API.", "Upgrade loadgen.")
    return _BY_NAME[name]


def protocol_of(body: Json) -> Protocol | None:
    """The one that a request body was written for."""
    return next((protocol for protocol in PROTOCOLS if protocol.prompt_field in body), None)
