"""Inside loadgen, a request is in the chat API's terms. These are what the other protocols translate it with."""

import json
from typing import Any, NamedTuple

from loadgen.model.format import Json
from loadgen.protocols.discovery import field, objects

IMAGES = "images"  # among the fields that a protocol takes, although they stand in the messages
NEED_ROLES = ("tools", IMAGES)
CHAT_LIMITS = ("max_completion_tokens", "max_tokens")


class Image(NamedTuple):
    url: str

    @property
    def media_type(self) -> str:
        return self.url.partition(";")[0].removeprefix("data:")

    @property
    def base64(self) -> str | None:
        """None for a link."""
        return self.url.partition(",")[2] if self.url.startswith("data:") else None


class Call(NamedTuple):
    """One that an earlier turn made."""

    id: str
    name: str
    arguments: str

    @property
    def parsed(self) -> Json:
        """A model's own may have been cut short."""
        try:
            arguments = json.loads(self.arguments)
        except ValueError:
            return {}
        return arguments if isinstance(arguments, dict) else {}


def renamed(fields: Json, names: dict[str, str]) -> Json:
    return {names.get(name, name): value for name, value in fields.items()}


def image_in(part: Any) -> Image | None:
    url = field(field(part, "image_url"), "url")
    return Image(url) if isinstance(url, str) else None


def images_in(message: Json) -> list[Image]:
    return [image for part in objects(message.get("content")) if (image := image_in(part))]


def calls_in(message: Json) -> list[Call]:
    calls = []
    for call in objects(message.get("tool_calls")):
        function = call.get("function")
        arguments = field(function, "arguments")
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        calls.append(Call(str(call.get("id")), str(field(function, "name")), text))
    return calls


def as_chat_tool(name: Any, parameters: Any) -> Json:
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def named_tool(tool_choice: Any) -> Any:
    return field(field(tool_choice, "function"), "name")


def schema_in(response_format: Any) -> Any:
    """None unless it asks for JSON."""
    if "json" not in str(field(response_format, "type")):
        return None
    named = field(field(response_format, "json_schema"), "schema") or field(response_format, "schema")
    return named or {"type": "object"}


def as_response_format(schema: Any) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema}}
