"""What Anthropic's, Ollama's and llama.cpp's bodies say in their own words, in those of chat.

Each piece is known by its shape, since a row does not name its API. What is already chat's stays as it is.
"""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

from loadgen.model.format import Json
from loadgen.protocols.discovery import field, objects
from loadgen.protocols.messages import content_text, renamed
from loadgen.workload.data.row import BadRow
from loadgen.workload.data.texts import holds_media

_RENAMED = {"stop_sequences": "stop", "n_cmpl": "n"}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_THOUGHTS = ("thinking", "redacted_thinking")
_OLLAMA_KEYS = ("images", "thinking", "tool_name")  # of a message
# Ollama's images are bare base64, whose first letters give the format.
_IMAGE_TYPES = {"iVBOR": "png", "/9j/": "jpeg", "R0lGOD": "gif", "UklGR": "webp"}


def chat_fields(body: Json) -> tuple[Json, list[str]]:
    """The body with its options translated, and the names of the parts that chat has no word for."""
    fields = renamed(body, _RENAMED)
    lost = _translate_tools(fields)
    for name in ("format", "json_schema"):
        if fields.get(name) == "json" or isinstance(fields.get(name), dict):
            fields["response_format"] = _response_format(fields.pop(name))
    if rivals := fields.pop("n_probs", None):
        fields |= {"logprobs": True, "top_logprobs": rivals}
    return fields, lost


def _response_format(schema: Any) -> Json:
    if schema in ("json", {}):
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def _translate_tools(fields: Json) -> list[str]:
    lost = []
    choice = fields.get("tool_choice")
    kind = str(field(choice, "type"))
    if kind == "tool":
        fields["tool_choice"] = {"type": "function", "function": {"name": field(choice, "name")}}
    elif kind in _TOOL_CHOICES:
        fields["tool_choice"] = _TOOL_CHOICES[kind]
    if field(choice, "disable_parallel_tool_use"):
        lost.append("tool_choice.disable_parallel_tool_use")
    if tools := objects(fields.get("tools")):
        lost += [f"tools.{tool['name']}" for tool in tools if _is_built_in(tool)]
        fields["tools"] = [as_chat_tool(tool) for tool in tools if not _is_built_in(tool)]
        if not fields["tools"]:
            del fields["tools"]
            fields.pop("tool_choice", None)
    return lost


def _is_built_in(tool: Json) -> bool:
    """Such as Anthropic's web search."""
    return "name" in tool and tool.get("type") not in (None, "custom", "function")


def as_chat_tool(tool: Json) -> Json:
    """Data sets, Anthropic's API and the Responses API give a function with no wrapper."""
    if "name" not in tool:
        return tool
    function = {key: value for key, value in tool.items() if key not in ("type", "cache_control")}
    return {"type": "function", "function": renamed(function, {"input_schema": "parameters"})}


def chat_messages(messages: list[Json]) -> list[Json]:
    translated = [each for message in messages for each in _from_blocks(_from_ollama(message))]
    return list(_with_call_ids(translated))


def _from_ollama(message: Json) -> Json:
    kept = {key: value for key, value in message.items() if key not in _OLLAMA_KEYS}
    if images := message.get("images"):
        text = {"type": "text", "text": content_text(message.get("content"))}
        kept["content"] = [text, *map(_bare_image, images if isinstance(images, list) else [images])]
    return kept


def _bare_image(image: Any) -> Json:
    if isinstance(image, str):
        if image.startswith(("data:", "http://", "https://")):
            return _image(image)
        for opening, kind in _IMAGE_TYPES.items():
            if image.startswith(opening):
                return _image(f"data:image/{kind};base64,{image}")
    raise holds_media("images")


def _image(url: Any) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def _from_blocks(message: Json) -> list[Json]:
    """In chat, a call stands beside the content, and each result is a message of its own."""
    blocks = message.get("content")
    if not isinstance(blocks, list):
        return [message]
    results: list[Json] = []
    calls = []
    parts = []
    for block in blocks:
        kind = field(block, "type")
        if kind == "tool_use":
            function = {"name": block.get("name"), "arguments": block.get("input") or {}}
            calls.append({"id": block.get("id"), "function": function})
        elif kind == "tool_result":
            results.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content_text(block)})
            # A tool's message holds only text, so the user shows its images.
            parts += [_part(inner) for inner in objects(block.get("content")) if inner.get("type") == "image"]
        elif kind not in _THOUGHTS:
            parts.append(_part(block))
    if calls:
        return [*results, message | {"content": content_text(parts), "tool_calls": calls}]
    if results and not parts:
        return results
    return [*results, message | {"content": parts or ""}]


def _part(block: Any) -> Any:
    kind = str(field(block, "type"))
    source = field(block, "source")
    if kind == "image" and field(source, "url"):
        return _image(source["url"])
    if kind == "image" and field(source, "data"):
        return _image(f"data:{source.get('media_type')};base64,{source['data']}")
    if source or kind.endswith(("_tool_use", "_tool_result")):  # a document, or what the server did by itself
        text = content_text(block)
        if source and not text:
            raise BadRow(f"a message holds a block of the type {kind!r}, which chat has no word for")
        return {"type": "text", "text": text}
    return block


def _with_call_ids(messages: list[Json]) -> Iterator[Json]:
    """Ollama's calls need no id, and their results follow in order."""
    numbers = count(1)
    unanswered: list[str] = []
    for message in messages:
        if calls := [_call(call, next(numbers)) for call in objects(message.get("tool_calls"))]:
            unanswered = [call["id"] for call in calls]
            yield message | {"tool_calls": calls}
        elif message.get("role") == "tool" and unanswered and not message.get("tool_call_id"):
            yield message | {"tool_call_id": unanswered.pop(0)}
        else:
            yield message


def _call(call: Json, number: int) -> Json:
    function = call.get("function")
    if isinstance(function, dict) and not isinstance(function.get("arguments"), str):
        arguments = json.dumps(function.get("arguments") or {}, ensure_ascii=False)
        call = call | {"function": {"name": function.get("name"), "arguments": arguments}}
    return {"type": "function"} | call | {"id": call.get("id") or f"call{number:05}"}  # Mistral's have nine letters
