"""Read the events of a chat or completions answer."""

from typing import Any

import msgspec
from msgspec import Struct

from loadgen.model.format import Json
from loadgen.protocols.answer import Answer
from loadgen.protocols.discovery import field
from loadgen.protocols.faults import find_fault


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
    usage: Json | None = None
    error: Any = None
    object: Any = None


_decode = msgspec.json.Decoder(_Event).decode
_NO_DELTA = _Delta()


class OpenAiAnswer(Answer):
    def read(self, data: bytes, at: float) -> bool:
        if data == b"[DONE]":
            self.done = True
            return True
        event = _decode(data)
        if event.error or event.object == "error":
            self.fail(find_fault(msgspec.json.decode(data)))
            return True
        if event.usage:
            self._count(event.usage)
        if event.choices is None:
            return event.usage is not None
        for choice in event.choices:
            delta = choice.delta
            # A plain token is read here, with no further call: that is the hot path.
            if delta and type(text := delta.content) is str and text:
                self.add(text, at)
            else:
                self._read_rest(choice, at)
            if choice.finish_reason:
                self.finish = choice.finish_reason
                self.progress_at = at
        return True

    def _read_rest(self, choice: _Choice, at: float) -> None:
        delta = choice.delta or choice.message or _NO_DELTA
        text = choice.text if delta is _NO_DELTA else _joined(delta.content)
        if text:
            self.add(text, at)
        elif delta.reasoning or delta.reasoning_content:
            self.add_thought(at)
        elif other := _other_output(delta):
            self.add(str(other), at)
        elif text == "" and self._is_silent_token(choice, delta):
            self.add("", at)

    def _is_silent_token(self, choice: _Choice, delta: _Delta) -> bool:
        """Half a character or a hidden token has no text. Neither has the opening role, nor the finish."""
        is_opening = bool(delta.role) and not self.chunks
        return not (choice.finish_reason or is_opening)

    def _count(self, usage: Json) -> None:
        self.input_tokens = self.count(usage.get("prompt_tokens"))
        self.output_tokens = self.count(usage.get("completion_tokens"))
        self.cached_tokens = self.count(field(usage.get("prompt_tokens_details"), "cached_tokens"))


def _joined(content: str | list[Any] | None) -> str | None:
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content


def _other_output(delta: _Delta) -> Any:
    return delta.tool_calls or delta.function_call or delta.refusal
