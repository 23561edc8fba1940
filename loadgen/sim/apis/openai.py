"""OpenAI's chat and text completions."""

import json
import zlib
from typing import Any

from loadgen.sim.apis.base import DEFAULT_MAX_TOKENS, Call, ErrorReply, Event, Json, Page, new_generation
from loadgen.sim.apis.wishes import openai_wishes
from loadgen.sim.config import Config
from loadgen.sim.generation import Flaw, Generation, Refusal
from loadgen.sim.language import Token, digest

_MODEL = "sim"
_ADAPTER_PREFIX = "lora"  # any model so named is served too
_CHAT_PATH = "/v1/chat/completions"
_COMPLETIONS_PATH = "/v1/completions"
_TEMPLATE_TOKENS = 4  # what a chat template adds to each message
_IMAGE_TOKENS = 64  # whatever its size
_TOKEN_IDS = 50_000
TOKENIZE_PATH = "/tokenize"


class OpenAi:
    def generates_at(self, path: str) -> bool:
        return path in (_CHAT_PATH, _COMPLETIONS_PATH)

    def read(self, path: str, body: bytes, config: Config) -> Call:
        fields = json.loads(body)
        _check_model(fields, config)
        return _Call(fields, chat=path == _CHAT_PATH)

    def error(self, refusal: Refusal) -> ErrorReply:
        return ErrorReply(refusal.status, {"error": {"message": refusal.message, "code": refusal.status}})

    def page(self, path: str, config: Config) -> Page | None:
        if path != "/v1/models":
            return None
        model = {"id": _MODEL, "object": "model", "owned_by": "loadgen", "max_model_len": config.window}
        adapters = [
            {"id": name, "object": "model", "owned_by": "loadgen", "parent": _MODEL, "max_model_len": None}
            for name in config.adapters
        ]
        return {"object": "list", "data": [model, *adapters]}


class _Call:
    def __init__(self, body: Json, chat: bool) -> None:
        self.generation = _read_generation(body, chat)
        self.stream = bool(body.get("stream"))
        self.incremental = self.stream
        self._body = body
        self._chat = chat

    def part(self, index: int, start: int, end: int) -> Json:
        return {"model": _MODEL, "choices": [self._choice(index, start, end, finish=None)]}

    def ending(self) -> list[Event]:
        steps = self.generation.steps
        start = steps if self.stream else 0
        choices = [
            self._choice(index, start, steps, choice.finish) for index, choice in enumerate(self.generation.choices)
        ]
        if not self.stream:
            return [{"model": _MODEL, "choices": choices, "usage": self._usage()}]
        events: list[Event] = [{"model": _MODEL, "choices": [choice]} for choice in choices]
        options = self._body.get("stream_options")
        if options and options.get("include_usage"):
            events.append({"choices": [], "usage": self._usage()})
        events.append("[DONE]")
        return events

    def _choice(self, index: int, start: int, end: int, finish: str | None) -> Json:
        tokens = self.generation.choices[index].tokens[start:end]
        said: Json = {"index": index}
        if not self._chat:
            said["text"] = _text(tokens)
        elif self.stream:
            said["delta"] = self._message(index, start, tokens)
        else:
            said["message"] = {"content": ""} | self._message(index, start, tokens)
        rivals = self.generation.wishes.top_logprobs
        if rivals is not None and tokens and Flaw.LOGPROBS not in self.generation.flaws:
            said["logprobs"] = _chat_logprobs(tokens, rivals) if self._chat else _text_logprobs(tokens, rivals)
        said["finish_reason"] = finish
        return said

    def _message(self, index: int, start: int, tokens: list[Token]) -> Json:
        choice = self.generation.choices[index]
        message: Json = {}
        if tokens and tokens[0].thought:
            message["reasoning_content"] = _text([token for token in tokens if token.thought])
            tokens = [token for token in tokens if not token.thought]
        if tokens and choice.tool:
            call: Json = {"index": 0, "function": {"arguments": _text(tokens)}}
            if start == 0 or choice.tokens[start - 1].thought:  # only its first part names the call
                call |= {"id": f"call_{index}", "type": "function"}
                call["function"]["name"] = choice.tool
            message |= {"content": None, "tool_calls": [call]}
        elif tokens:
            message["content"] = _text(tokens)
        return message

    def _usage(self) -> Json:
        generation = self.generation
        return {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.reported_tokens,
            "total_tokens": generation.prompt_tokens + generation.made_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }


def tokenize(body: bytes, config: Config) -> Json:
    """vLLM's route. It counts as a generation would, and takes a prompt of any length."""
    fields = json.loads(body)
    _check_model(fields, config)
    generation = _read_generation(fields, chat="messages" in fields)
    template = [0] * (generation.prompt_tokens - len(generation.words))
    ids = [zlib.crc32(word.encode(errors="replace")) % _TOKEN_IDS for word in generation.words]
    return {
        "count": generation.prompt_tokens,
        "max_model_len": config.window,
        "tokens": template + ids,
        "token_strs": None,
    }


def _text(tokens: list[Token]) -> str:
    return "".join([token.text for token in tokens])


def _chat_logprobs(tokens: list[Token], rivals: int) -> Json:
    steps = []
    for token in tokens:
        top = [{"token": text, "logprob": logprob} for text, logprob in token.rivals(rivals)]
        steps.append({"token": token.text, "logprob": token.logprob, "top_logprobs": top})
    return {"content": steps}


def _text_logprobs(tokens: list[Token], rivals: int) -> Json:
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [dict(token.rivals(rivals)) for token in tokens],
    }


def _check_model(body: Json, config: Config) -> None:
    model = body.get("model", _MODEL)
    if model not in (_MODEL, *config.adapters) and not str(model).startswith(_ADAPTER_PREFIX):
        raise Refusal(404, f"The model `{model}` does not exist.")


def _read_generation(body: Json, chat: bool) -> Generation:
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


def _parts(message: Json) -> list[Json]:
    content = message.get("content") if message.get("tool_calls") else message["content"]
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": "" if content is None else str(content)}]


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
