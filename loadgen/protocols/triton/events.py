"""Read the events of a generate answer. Backends differ in what they repeat and in how they count."""

import json
import re
from typing import Any

import msgspec

from loadgen.model.request import Request
from loadgen.protocols.answer import Answer
from loadgen.protocols.faults import find_fault
from loadgen.protocols.messages import content_text

_START_TOKENS = re.compile(r"(<[^>]{1,40}>)*\s*")  # such as <s>, before an echoed prompt
_CUMULATIVE_AFTER = 3  # events in a row that each begin with the one before: too many for chance
_REWRITTEN_CHARACTERS = 4  # cumulative text can shrink this much, when a half character is completed
_RISING_SHARE = 0.9  # a total rises with nearly every event, and a count for each event seldom does


class TritonAnswer(Answer):
    needs_finish = False

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._body = request.body or b"{}"
        self._prompt: str | None = None
        self._previous = ""
        self._growing = 0  # events in a row that each began with the one before
        self._count_sum = 0
        self._last_count = 0
        self._count_rises = 0

    def read(self, data: bytes, at: float) -> bool:
        if data == b"[DONE]":  # from a gateway
            return True
        event = msgspec.json.decode(data, type=dict)
        if fault := find_fault(event):
            self.fail(fault)
            return True
        if "text_output" not in event:
            return "model_name" in event
        finish = _scalar(event.get("finish_reason"))
        if finish not in (None, "", "None"):
            self.first.finish = str(finish)
        if counted := self.count(_scalar(event.get("num_input_tokens"))):
            self.usage = self.usage._replace(input_tokens=counted)
        self._count_output(self.count(_scalar(event.get("num_output_tokens"))))
        whole = str(_scalar(event["text_output"]) or "")
        text = self._without_echo(whole)
        if whole and not text:  # an event that is only the echo carries no token
            return True
        if new := self._new_part(text):
            self.add(self.first, new, at)
        else:
            self.add_silent(self.first, at)
        return True

    def _without_echo(self, text: str) -> str:
        """Older backends open with the prompt: in the first event, or in each if the text is cumulative."""
        if self._prompt is None:
            self._prompt = content_text(json.loads(self._body).get("text_input")).strip()
        prompt = self._prompt
        if not prompt or len(text) < len(prompt):
            return text
        if self.chunks and not self._growing:
            return text
        return _after(prompt, text)

    def _new_part(self, text: str) -> str:
        """BLS and the LLM API model send all the text so far in every event."""
        previous = self._previous
        self._previous = text
        if self._growing >= _CUMULATIVE_AFTER and len(text) >= len(previous) - _REWRITTEN_CHARACTERS:
            return text[len(previous) :]
        if self._growing == len(self.first.stamps) and len(text) > len(previous) and text.startswith(previous):
            self._growing += 1
            if self._growing == _CUMULATIVE_AFTER:  # the earlier ones were cumulative as well
                self.first.text = bytearray(previous.encode())
                return text[len(previous) :]
        elif text:
            self._growing = 0
        return text

    def _count_output(self, count: int | None) -> None:
        """Backends count for each event, or in total."""
        if count is None:
            return
        self._count_sum += count
        self._count_rises += count > self._last_count
        self._last_count = count
        in_total = count > 0 and self._count_rises >= max(2, _RISING_SHARE * self.chunks)
        self.usage = self.usage._replace(output_tokens=count if in_total else self._count_sum)


def _after(prompt: str, text: str) -> str:
    if text.startswith(prompt):
        return text[len(prompt) :]
    opening = _START_TOKENS.match(text)
    if opening and text.startswith(prompt, opening.end()):
        return text[opening.end() + len(prompt) :]
    return text


def _scalar(value: Any) -> Any:
    """Outputs are tensors, so a single value may come inside lists."""
    while isinstance(value, list):
        value = value[0] if value else None
    return value
