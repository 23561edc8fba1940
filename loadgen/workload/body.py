"""One request body, sent byte for byte."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from loadgen.errors import UsageError
from loadgen.model import Json, Request
from loadgen.protocols import bodies
from loadgen.text import estimate_tokens
from loadgen.workload.textfile import read_text

_LIMIT = 64 << 20


def read_body(path: Path) -> tuple[bytes, Json]:
    """The bytes to send and their meaning. Only a file that is not plain UTF-8 is converted."""
    text = read_text(path, _LIMIT, newline="")
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        several = error.msg == "Extra data"
        raise UsageError(
            f"{path}, line {error.lineno}, column {error.colno}: not one JSON body ({error.msg}).",
            "A file of several requests goes to --data." if several else "Save only what follows curl's -d.",
        ) from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a request body.") from None
    if not isinstance(fields, dict) or not bodies.api_of(fields):
        raise UsageError(
            f"{path} is not a request body: it has no messages, prompt or text_input.",
            "A file of several requests goes to --data.",
        )
    return text.encode(), fields


def body_request(body: bytes, fields: Json, overhead: int = 0) -> Request:
    return Request(
        index=0,
        kind="body",
        body=body,
        stream=bodies.is_streamed(fields),
        input_tokens=overhead + estimate_tokens(bodies.prompt_text(fields), sample=_LIMIT),
        output_tokens=bodies.output_limit(fields),
        forced=bodies.forces_length(fields),
    )


@dataclass(frozen=True)
class Repeated:
    request: Request

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request]:
        return (replace(self.request, index=index) for index in count(first + part, parts))
