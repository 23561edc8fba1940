"""The OpenAI chat and completions protocols."""

from typing import Any

import msgspec
from msgspec import Struct

from loadgen.model import Dialect, Json, Request
from loadgen.protocols.answer import Answer
from loadgen.protocols.bodies import flatten
from loadgen.protocols.faults import find_fault


def build(request: Request, dialect: Dialect, stream: bool) -> Json:
    body: Json = {"model": dialect.model} if dialect.model else {}
    if dialect.api == "chat":
        body["messages"] = request.messages
    else:
        body["prompt"] = flatten(request.messages)
    body[dialect.limit_field] = request.output_tokens
    body["stream"] = stream
    if stream and dialect.usage_option:
        body["stream_options"] = {"include_usage": True}
    if request.forced and dialect.force_field:
        body[dialect.force_field] = True if dialect.force_field == "ignore_eos" else request.output_tokens
    return body | request.params


class _Delta(Struct, gc=False):
    role: str | None = None
    content: str | list[Any] | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: Any = None
    tool_calls: Any = None
    function_call: Any = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Event(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: dict[str, Any] | None = None
    error: Any = None
    object: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class OpenAiAnswer(Answer):
    needs_finish = True

    def read(self, data: bytes, at: float) -> bool:
        """Take one event or a whole body. False if it is JSON of some other protocol."""
        if data == b"[DONE]":
            self.done = True
            return True
        event = _decode(data)
        if event.error or event.object == "error":
            self.fault = self.fault or find_fault(msgspec.json.decode(data))
            return True
        if event.usage:
            self._count(event.usage)
        for choice in event.choices or ():
            delta = choice.delta or choice.message
            text = choice.text if delta is None else delta.content
            if isinstance(text, list):
                text = "".join(str(part.get("text", "")) for part in text if isinstance(part, dict))
            if text:
                self.add(text, at)
            elif delta and (delta.reasoning or delta.reasoning_content):
                self.add_thought(at)
            elif delta and (other := delta.tool_calls or delta.function_call or delta.refusal):
                self.add(str(other), at)
            elif text == "" and not choice.finish_reason and not (delta and delta.role and not self.chunks):
                self.add("", at)
            if choice.finish_reason:
                self.finish, self.progress_at = choice.finish_reason, at
        return event.choices is not None or event.usage is not None

    def _count(self, usage: Json) -> None:
        details = usage.get("prompt_tokens_details")
        cached = details.get("cached_tokens") if isinstance(details, dict) else None
        self.input_tokens = self.count(usage.get("prompt_tokens"))
        self.output_tokens = self.count(usage.get("completion_tokens"))
        self.cached_tokens = self.count(cached)
