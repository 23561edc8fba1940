"""What a profile may hold itself or name a file for: a request body, and tools."""

import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationInfo

from loadgen.errors import UsageError
from loadgen.model.format import Json
from loadgen.workload.body import parse_body, read_body
from loadgen.workload.textfile import read_text

_TOOLS_LIMIT = 4 << 20  # a million tokens


@dataclass(frozen=True)
class Body:
    content: bytes
    fields: Json  # the same, decoded

    def text(self) -> str:
        return self.content.decode()


def body_from(value: object, info: ValidationInfo) -> Body:
    """From a mapping, its JSON text, or a file's name."""
    if isinstance(value, dict):
        value = json.dumps(value, ensure_ascii=False, default=_not_json)
    if not isinstance(value, str):
        raise ValueError("write the request as a mapping, or name the JSON file that holds it")
    try:
        if value.lstrip().startswith("{"):
            return Body(*parse_body(value, "this"))
        return Body(*read_body(_beside(value, info)))
    except UsageError as error:
        raise ValueError(error.message.removesuffix(".")) from None


def tools_in(name: str, info: ValidationInfo) -> object:
    """The file holds a list of them, or an object with one, such as a whole request."""
    try:
        held = json.loads(read_text(_beside(name, info), _TOOLS_LIMIT))
    except UsageError as error:
        raise ValueError(error.message.removesuffix(".")) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    held = held.get("tools") if isinstance(held, dict) else held
    if not isinstance(held, list):
        raise ValueError(f"{name} should hold a list of tools")
    return held


def _beside(name: str, info: ValidationInfo) -> Path:
    """The context is the profile's folder. A stored profile has none, so that it can have no file read."""
    if not isinstance(info.context, Path):
        raise UsageError(f"{name} cannot be read from here.")
    return info.context / Path(name).expanduser()


def _not_json(value: object) -> object:
    raise ValueError(f"JSON has no {type(value).__name__}")
