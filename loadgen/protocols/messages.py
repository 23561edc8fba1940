"""Reads chat messages, and helps other protocols to translate them.

Inside loadgen, every request is in the chat API's terms.
"""

import json
from typing import Any, NamedTuple

from loadgen.model.format import Json
from loadgen.protocols.discovery import field, objects

IMAGES = "images"  # it counts as a field that a protocol may take, although images are in the messages
NEED_ROLES = ("tools", IMAGES)
CHAT_LIMITS = ("max_completion_tokens", "max_tokens")

# Where a message or one of its parts keeps words, in any API. Images, audio and ids are under other keys.
_WORDS = ("reasoning_content", "thinking", "text", "content", "parts", "refusal", "output", "summary")
_CALLS = ("tool_calls", "function_call", "function")
_ARGUMENTS = ("arguments", "input")  # of a call, as JSON or as an object


def content_text(content: Any) -> str:
    """Return the text of a message, of its content, or of any part of that."""
    if content is None:
        return ""
    if isinstance(content, list):
        return " ".join(filter(None, map(content_text, content)))
    if isinstance(content, dict):
        return content_text([*map(content.get, (*_WORDS, *_CALLS)), *_call(content), _document(content)])
    return str(content)


def _call(part: Json) -> list[Any]:
    for key in _ARGUMENTS:
        if key in part:
            return [part.get("name"), _as_written(part[key])]
    return []


def _as_written(arguments: Any) -> str:
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments, ensure_ascii=False, default=str)


def _document(part: Json) -> Any:
    """Return the text of an Anthropic document. Its images have a `source` too, but no text."""
    source = part.get("source")
    if not isinstance(source, dict):
        return None
    return source.get("data") if source.get("type") == "text" else source.get("content")


def flatten(messages: list[Json]) -> str:
    """Join a conversation into one prompt, for the APIs that have no roles."""
    return "\n".join(_message_text(message) for message in messages if isinstance(message, dict))


def _message_text(message: Json) -> str:
    content = message.get("content")
    if isinstance(content, str) and message.keys() <= {"role", "content"}:  # nearly all are, and this is the hot path
        return content
    return content_text(message)


class Image(NamedTuple):
    """An image in a message, as a link or a data URL."""

    url: str

    @property
    def media_type(self) -> str:
        return self.url.partition(";")[0].removeprefix("data:")

    @property
    def base64(self) -> str | None:
        """Its data, or None for a link."""
        return self.url.partition(",")[2] if self.url.startswith("data:") else None


class Call(NamedTuple):
    """A tool call that an earlier turn made."""

    id: str
    name: str
    arguments: str

    @property
    def parsed(self) -> Json:
        """Its arguments as an object. That is empty if the model's JSON was cut short."""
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
    """Return the schema that a `response_format` asks for, or None if it does not ask for JSON."""
    if "json" not in str(field(response_format, "type")):
        return None
    named = field(field(response_format, "json_schema"), "schema") or field(response_format, "schema")
    return named or {"type": "object"}


def as_response_format(schema: Any) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema}}
