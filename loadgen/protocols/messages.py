"""The text in a conversation."""

import json
from typing import Any

from loadgen.model.format import Json

# Where a message or one of its parts keeps words, in any API. Images, audio and ids are under other keys.
_WORDS = ("reasoning_content", "thinking", "text", "content", "parts", "refusal", "output", "summary")
_CALLS = ("tool_calls", "function_call", "function")
_ARGUMENTS = ("arguments", "input")  # of a call, as JSON or as an object


def content_text(content: Any) -> str:
    """Of a message, its content, or any part of that."""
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
    """Anthropic's documents have a source, as its images do."""
    source = part.get("source")
    if not isinstance(source, dict):
        return None
    return source.get("data") if source.get("type") == "text" else source.get("content")


def flatten(messages: list[Json]) -> str:
    """A conversation as one prompt, for the APIs that have no roles."""
    return "\n".join(_message_text(message) for message in messages if isinstance(message, dict))


def _message_text(message: Json) -> str:
    content = message.get("content")
    if isinstance(content, str) and message.keys() <= {"role", "content"}:  # nearly all are, and this is the hot path
        return content
    return content_text(message)
