"""Reads a request in OpenAI's chat or completions vocabulary. The other APIs put theirs into it first."""

from collections.abc import Mapping
from typing import Any

from loadgen.sim.apis.base import DEFAULT_MAX_TOKENS, Json, new_generation
from loadgen.sim.apis.wishes import openai_wishes
from loadgen.sim.generation import Generation, Refusal
from loadgen.sim.language import digest

_TEMPLATE_TOKENS = 4  # what a chat template adds to each message
_IMAGE_TOKENS = 64  # whatever its size


def read_generation(body: Json, chat: bool) -> Generation:
    messages = []
    parts = []
    text = body.get("prompt")
    if chat and body.get("messages"):
        messages = body["messages"]
        parts = [part for message in messages for part in _parts(message)]
        text = " ".join(map(_words_of, parts))
    images = sum(part["type"] == "image_url" for part in parts)
    unseen = _TEMPLATE_TOKENS * len(messages) + (_IMAGE_TOKENS - 1) * images
    generation = new_generation(text, _max_tokens(body), body, unseen)
    generation.images = images
    generation.turns = sum(message["role"] == "user" for message in messages)
    generation.wishes = openai_wishes(body, generation.words, chat)
    return generation


def read_translated(translated: Json, sent: Json) -> Generation:
    """The answer follows only what was translated. A trigger sees a field by either of its names."""
    generation = read_generation(translated, chat="messages" in translated)
    generation.fields = translated | sent
    return generation


def pick(fields: Json, *names: str, renamed: Mapping[str, str] | None = None) -> Json:
    """Those of these fields that are set. `renamed` leads from an API's name to OpenAI's."""
    spellings = {name: name for name in names} | dict(renamed or {})
    return {ours: fields[theirs] for theirs, ours in spellings.items() if fields.get(theirs) is not None}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def schema_format(schema: Json | None) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def _parts(message: Json) -> list[Json]:
    content = message.get("content") if message.get("tool_calls") else message["content"]
    if isinstance(content, list):
        return content
    return [text_part("" if content is None else str(content))]


def _words_of(part: Json) -> str:
    """An image stands as one word of its own, so that answers and the cache tell two images apart."""
    if part["type"] == "image_url":
        return f"<image-{digest(part['image_url']['url']):x}>"
    if part["type"] != "text":
        raise Refusal(400, f"the model takes no content of type {part['type']!r}")
    return str(part["text"])


def _max_tokens(body: Json) -> Any:
    if body.get("max_completion_tokens"):
        return body["max_completion_tokens"]
    return body.get("max_tokens", DEFAULT_MAX_TOKENS)
