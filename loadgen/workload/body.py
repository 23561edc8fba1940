"""One request body, sent byte for byte."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from loadgen.errors import UsageError
from loadgen.model.format import Json
from loadgen.model.request import BODY, Request
from loadgen.protocols import bodies
from loadgen.protocols.table import protocol_of
from loadgen.text import either, estimate_tokens
from loadgen.workload.textfile import read_text

_LIMIT = 64 << 20  # as much as one row of a data file may hold
_SEVERAL = "A file of several requests goes to --data."


def read_body(path: Path) -> tuple[bytes, Json]:
    """The bytes to send and their meaning. Only a file that is not plain UTF-8 is converted."""
    return parse_body(read_text(path, _LIMIT, newline=""), str(path))


def parse_body(text: str, name: str) -> tuple[bytes, Json]:
    fields = _decode(text, name)
    if not isinstance(fields, dict) or not protocol_of(fields):
        raise UsageError(f"{name} is not a request body: it has no {either(bodies.PROMPTS)}.", _SEVERAL)
    return text.encode(), fields


def _decode(text: str, name: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        message = f"{name}, line {error.lineno}, column {error.colno}: not one JSON body ({error.msg})."
        if error.msg == "Extra data":
            raise UsageError(message, _SEVERAL) from None
        raise UsageError(message, "Save only what follows curl's -d.") from None
    except RecursionError:
        raise UsageError(f"{name} is nested too deeply to be a request body.") from None


def body_request(body: bytes, fields: Json) -> Request:
    # The body is counted only once, so all of it is.
    prompt_tokens = estimate_tokens(bodies.prompt_text(fields), sample=_LIMIT)
    return Request(
        index=0,
        kind=BODY,
        body=body,
        stream=bodies.is_streamed(fields),
        input_tokens=prompt_tokens,
        output_tokens=bodies.output_limit(fields),
        forced=bodies.forces_length(fields),
    )


@dataclass(frozen=True)
class Repeated:
    """The same request at every index."""

    request: Request

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request]:
        for index in count(first + part, parts):
            yield replace(self.request, index=index)
