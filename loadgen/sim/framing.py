"""How the events of a stream are written."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

_PING = "event: ping\ndata: still here\n\n"


class Framing(NamedTuple):
    content_type: bytes
    write: Callable[[Any], str]
    ping: str  # what a client must pass over


def _data(event: object) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    return f"data: {json.dumps(event)}\n\n"


def _named(event: dict[str, Any]) -> str:
    if "type" not in event:
        return _data(event)
    return f"event: {event['type']}\n{_data(event)}"


def _line(event: object) -> str:
    return f"{json.dumps(event)}\n"


EVENTS = Framing(b"text/event-stream", _data, _PING)
NAMED_EVENTS = Framing(b"text/event-stream", _named, _PING)
LINES = Framing(b"application/x-ndjson", _line, ping="")
