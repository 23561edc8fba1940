"""The list of all protocols. To add one, write a subclass of `Protocol` and put it in `PROTOCOLS`."""

from msgspec.structs import replace

from loadgen.errors import UsageError
from loadgen.model.endpoint import Dialect
from loadgen.model.format import Json
from loadgen.model.request import Request
from loadgen.protocols.anthropic import Messages
from loadgen.protocols.llamacpp import LlamaCpp
from loadgen.protocols.ollama import Ollama
from loadgen.protocols.openai.chat import Chat, Completions
from loadgen.protocols.openai.embeddings import Embeddings
from loadgen.protocols.openai.responses import Responses
from loadgen.protocols.protocol import Protocol
from loadgen.protocols.raw import Raw
from loadgen.protocols.triton.generate import Generate, GenerateOverGrpc
from loadgen.text import either

GRPC = GenerateOverGrpc()
RAW = Raw()
# Without --api, a server is tried for each protocol in this order.
PROTOCOLS: tuple[Protocol, ...] = (
    Chat(),
    Completions(),
    Generate(),
    GRPC,
    Responses(),
    Messages(),
    Embeddings(),
    Ollama(),
    LlamaCpp(),
    RAW,
)
DEFAULT = PROTOCOLS[0]
NAMES = tuple(protocol.name for protocol in PROTOCOLS)
LISTED = either(NAMES)
_BY_NAME = dict(zip(NAMES, PROTOCOLS, strict=True))


def protocol_named(name: str) -> Protocol:
    if name not in _BY_NAME:
        raise UsageError(f"This loadgen does not speak the {name} API.", "Upgrade loadgen.")
    return _BY_NAME[name]


def dialect_for(request: Request, dialect: Dialect) -> Dialect:
    """Return the run's dialect, or one for the other protocol of its family that the request names."""
    if request.api is None or request.api == dialect.api:
        return dialect
    return replace(dialect, api=request.api, limit_field=protocol_named(request.api).limit_fields[-1])


def protocols_for(body: Json) -> list[Protocol]:
    """Return the protocols that could take this body, the likeliest first."""
    able = [each for each in PROTOCOLS if body.keys() & {each.prompt_field, each.other_prompt_field} - {""}]
    return sorted(able, key=lambda each: not (each.is_usual or each.is_marked(body)))


def protocol_of(body: Json) -> Protocol | None:
    """Return the protocol that this body was most likely written for."""
    return next(iter(protocols_for(body)), None)
