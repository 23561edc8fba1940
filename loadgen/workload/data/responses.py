"""A body for the Responses API in the words of chat, which every protocol is built from."""

from typing import Any, NamedTuple

from loadgen.model.format import Json
from loadgen.protocols.messages import content_text
from loadgen.workload.data.as_chat import as_chat_tool
from loadgen.workload.data.row import BadRow, said

_ALIKE = ("model", "temperature", "top_p", "stream", "max_output_tokens", "max_tokens")


class Translated(NamedTuple):
    messages: list[Json]
    options: Json
    used: list[str]  # the body's keys that they were made from


def responses_as_chat(given: Any, body: Json) -> Translated:
    """`given` is the body's input."""
    options = {key: body[key] for key in _ALIKE if key in body}
    tools = body.get("tools")
    # A built-in tool, such as a web search, has no name, and chat has no word for it.
    if isinstance(tools, list) and tools and all(isinstance(tool, dict) and "name" in tool for tool in tools):
        options["tools"] = list(map(as_chat_tool, tools))
    messages = _messages(given)
    instructions = said(content_text(body.get("instructions")), "system") if messages else []
    return Translated(instructions + messages, options, [*options, "instructions"])


def _messages(given: Any) -> list[Json]:
    if not isinstance(given, list) or all(isinstance(item, str) for item in given):
        return said(content_text(given))
    if not all(isinstance(item, dict) for item in given):
        raise BadRow("the input is neither text nor a list of messages")
    return [_message(item) for item in given if item.get("type") != "reasoning"]


def _message(item: Json) -> Json:
    if item.get("type") == "function_call":
        function = {"name": item.get("name"), "arguments": item.get("arguments")}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    if item.get("type") == "function_call_output":
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": content_text(item)}
    return {"role": item.get("role", "user"), "content": _content(item)}


def _content(item: Json) -> str | list[Json]:
    parts = item.get("content")
    if not isinstance(parts, list):
        return content_text(item)
    urls = [part["image_url"] for part in parts if isinstance(part, dict) and isinstance(part.get("image_url"), str)]
    if not urls:
        return content_text(parts)
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"type": "text", "text": content_text(parts)}, *images]
