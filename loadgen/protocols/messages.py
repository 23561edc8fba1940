"""The text in a conversation."""

from typing import Any

from loadgen.model.format import Json


def content_text(content: Any) -> str:
    if content is None:
        return ""
    if isinstance(content, list):
        return " ".join(map(_part_text, content))
    return str(content)


def _part_text(part: Any) -> str:
    return content_text(part.get("text") if isinstance(part, dict) else part)


def flatten(messages: list[Json]) -> str:
    """A conversation as one prompt, for the APIs that have no roles."""
    return "\n".join(content_text(message.get("content")) for message in messages if isinstance(message, dict))
