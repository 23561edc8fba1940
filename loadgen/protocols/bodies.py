"""Read and edit a request body of any of the protocols."""

import json
from collections.abc import Callable
from typing import Any

from loadgen.model import Api, Json

LIMITS = ("max_completion_tokens", "max_tokens", "sampling_param_max_tokens", "max_new_tokens")
MINIMUMS = ("min_tokens", "min_length", "sampling_param_min_tokens")
_PROMPTS = ("messages", "prompt", "text_input")


def api_of(body: Json) -> Api | None:
    apis: tuple[Api, ...] = ("chat", "completions", "triton")
    return next((api for api, key in zip(apis, _PROMPTS, strict=True) if key in body), None)


def content_text(content: Any) -> str:
    if isinstance(content, list):
        return " ".join(content_text(part.get("text") if isinstance(part, dict) else part) for part in content)
    return "" if content is None else str(content)


def flatten(messages: list[Json]) -> str:
    """A conversation as one prompt, for the APIs that have no roles."""
    return "\n".join(content_text(message.get("content")) for message in messages if isinstance(message, dict))


def prompt_text(body: bytes | Json) -> str:
    fields = json.loads(body) if isinstance(body, bytes) else body
    if isinstance(fields.get("messages"), list):
        return flatten(fields["messages"])
    return content_text(fields.get("prompt") or fields.get("text_input"))


def options(body: Json) -> Json:
    """Every option in one flat mapping, wherever the protocol keeps it."""
    found: Json = {}
    edit_options(body, lambda place: found.update(place) or place)
    return {k: v for k, v in found.items() if k not in (*_PROMPTS, "parameters", "sampling_parameters")}


def edit_options(body: Json, edit: Callable[[Json], Json]) -> Json:
    """Apply `edit` to the top level and to Triton's two nested places for options."""
    body = dict(edit(body))
    if isinstance(body.get("parameters"), dict):
        body["parameters"] = edit(body["parameters"])
    try:
        if isinstance(nested := json.loads(body.get("sampling_parameters") or "null"), dict):
            body["sampling_parameters"] = json.dumps(edit(nested))
    except (TypeError, ValueError):
        pass  # the server will say what is wrong with it
    return body


def output_limit(body: Json) -> int | None:
    found = options(body)
    return next((found[name] for name in LIMITS if type(found.get(name)) is int and found[name] >= 0), None)


def is_streamed(body: Json) -> bool:
    found = options(body)
    return bool(found.get("stream") or found.get("streaming"))


def forces_length(body: Json) -> bool:
    found, limit = options(body), output_limit(body)
    if found.get("stop") or found.get("stop_words") or found.get("response_format"):
        return False
    return found.get("ignore_eos") is True or (limit is not None and limit in map(found.get, MINIMUMS))
