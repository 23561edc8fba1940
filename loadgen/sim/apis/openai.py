"""OpenAI's chat and text completions."""

import json
from typing import Any

from loadgen.sim.apis.base import DEFAULT_MAX_TOKENS, Call, ErrorReply, Event, Json, Page, new_generation
from loadgen.sim.config import Config
from loadgen.sim.generation import Generation, Refusal

_MODEL = "sim"
_ADAPTER_PREFIX = "lora"  # any model so named is served too
_CHAT_PATH = "/v1/chat/completions"
_COMPLETIONS_PATH = "/v1/completions"
_TEMPLATE_TOKENS = 4  # what a chat template adds to each message
_JSON_ANSWER = ('{"mood":', '"calm"}')


class OpenAi:
    def generates_at(self, path: str) -> bool:
        return path in (_CHAT_PATH, _COMPLETIONS_PATH)

    def read(self, path: str, body: bytes) -> Call:
        return _Call(json.loads(body), chat=path == _CHAT_PATH)

    def error(self, refusal: Refusal) -> ErrorReply:
        return ErrorReply(refusal.status, {"error": {"message": refusal.message, "code": refusal.status}})

    def page(self, path: str, config: Config) -> Page | None:
        if path != "/v1/models":
            return None
        model = {"id": _MODEL, "object": "model", "owned_by": "loadgen", "max_model_len": config.window}
        return {"object": "list", "data": [model]}


class _Call:
    def __init__(self, body: Json, chat: bool) -> None:
        _check_model(body.get("model", _MODEL))
        self.generation = _read_generation(body, chat)
        self.stream = bool(body.get("stream"))
        self.incremental = self.stream
        self._body = body
        self._chat = chat

    def token(self, text: str) -> Json:
        return self._event(text, finish=None)

    def ending(self, text: str | None) -> list[Event]:
        finish = "length" if self.generation.reached_limit else "stop"
        last = self._event(text, finish)
        if not self.stream:
            return [last | {"usage": self._usage()}]
        events: list[Event] = [last]
        options = self._body.get("stream_options")
        if options and options.get("include_usage"):
            events.append({"choices": [], "usage": self._usage()})
        events.append("[DONE]")
        return events

    def _event(self, text: str | None, finish: str | None) -> Json:
        choice = {"index": 0, **self._content(text), "finish_reason": finish}
        return {"model": _MODEL, "choices": [choice]}

    def _content(self, text: str | None) -> Json:
        if not self._chat:
            return {"text": text or ""}
        message = {}
        if text is not None:
            message["content"] = text
        if self.stream:
            return {"delta": message}
        return {"message": message}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.generation.prompt_tokens,
            "completion_tokens": self.generation.made_tokens,
            "prompt_tokens_details": {"cached_tokens": self.generation.cached_tokens},
        }


def _check_model(model: object) -> None:
    if model != _MODEL and not str(model).startswith(_ADAPTER_PREFIX):
        raise Refusal(404, f"The model `{model}` does not exist.")


def _read_generation(body: Json, chat: bool) -> Generation:
    messages = []
    text = body.get("prompt")
    if chat and body.get("messages"):
        messages = body["messages"]
        text = " ".join(str(message["content"]) for message in messages)
    generation = new_generation(text, _max_tokens(body), body, _TEMPLATE_TOKENS * len(messages))
    generation.turns = sum(message["role"] == "user" for message in messages)
    if generation.structured:
        generation.script = list(_JSON_ANSWER)
    return generation


def _max_tokens(body: Json) -> Any:
    if body.get("max_completion_tokens"):
        return body["max_completion_tokens"]
    return body.get("max_tokens", DEFAULT_MAX_TOKENS)
