"""Reads the events of Triton's generate route."""

import json
import re
from itertools import pairwise
from typing import Any

import msgspec

from loadgen.model.endpoint import Dialect
from loadgen.model.request import Request
from loadgen.protocols.answer import Answer
from loadgen.protocols.faults import find_fault
from loadgen.protocols.messages import content_text

_START_TOKENS = re.compile(r"(<[^>]{1,40}>)*\s*")  # such as <s>, before an echoed prompt
_CUMULATIVE_AFTER = 3  # events in a row that each begin with the one before: too many for chance
_REWRITTEN_CHARACTERS = 4  # cumulative text can shrink this much, when a half character is completed
_RISING_SHARE = 0.9  # a total rises with nearly every event, and a count for each event seldom does
_EVENTS_KEPT = 32  # enough to tell how a backend streams
_HALF_CHARACTER = "\ufffd"
_END_TOKENS = 2  # a backend may count this many beyond the limit


class TritonAnswer(Answer):
    """Reads a generate answer. Backends differ: some echo the prompt, and some repeat all text and counts so far."""

    needs_finish = False

    def __init__(self, request: Request, dialect: Dialect | None = None) -> None:
        super().__init__(request)
        self._cumulative_text = dialect.cumulative_text if dialect else None
        self._cumulative_counts = dialect.cumulative_counts if dialect else None
        self._texts: list[str] = []  # of the first events, as they came
        self._counts: list[int] = []
        self._body = request.body or b"{}"
        self._prompt: str | None = None
        self._previous = ""
        self._growing = 0  # events in a row that each began with the one before
        self._count_sum = 0
        self._last_count = 0
        self._highest_count = 0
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
        if len(event) > 1:
            self._read_outputs(event)
        whole = str(_scalar(event["text_output"]) or "")
        if whole and self._cumulative_text is None and len(self._texts) < _EVENTS_KEPT:
            self._texts.append(whole)
        text = self._without_echo(whole)
        if whole and not text:  # an event that is only the echo carries no token
            return True
        if new := self._new_part(text):
            self.add(self.first, new, at)
        else:
            self.add_silent(self.first, at)
        return True

    def _read_outputs(self, event: dict[str, Any]) -> None:
        """Read the finish reason and the token counts."""
        finish = _scalar(event.get("finish_reason"))
        if finish not in (None, "", "None"):
            self.first.finish = str(finish)
        counted = self.count(_scalar(event.get("num_input_tokens")))
        if counted and counted != self.usage.input_tokens:
            self.usage = self.usage._replace(input_tokens=counted)
        self._count_output(self.count(_scalar(event.get("num_output_tokens"))))

    def repeats_text(self) -> bool | None:
        """Return whether each event held all the text so far, or None if this answer does not show it."""
        steps = list(pairwise(text.rstrip(_HALF_CHARACTER) for text in self._texts))
        if not all(later.startswith(earlier) for earlier, later in steps):
            return False
        growth = sum(len(later) > len(earlier) for earlier, later in steps)
        return True if growth >= _CUMULATIVE_AFTER else None

    def repeats_counts(self) -> bool | None:
        """Return whether each event's count was the total so far, or None if this answer does not show it."""
        counts = self._counts
        if len(counts) < 2:
            return None
        if sum(counts) > self.limit + _END_TOKENS:
            return True
        return False if sum(counts) >= self.limit or counts != sorted(counts) or max(counts) == 1 else None

    def _without_echo(self, text: str) -> str:
        """Strip the prompt. Older backends echo it in the first event, or in each if the text is cumulative."""
        if self._prompt is None:
            self._prompt = content_text(json.loads(self._body).get("text_input")).strip()
        prompt = self._prompt
        if not prompt or len(text) < len(prompt):
            return text
        if self.chunks and not (self._growing or self._cumulative_text):
            return text
        return _after(prompt, text)

    def _new_part(self, text: str) -> str:
        """Return the text that this event adds. BLS and the LLM API model send all text so far in every event."""
        if self._cumulative_text is None:
            return self._guess_new_part(text)
        if not self._cumulative_text:
            return text
        new = text[len(self._previous) :]
        if new:
            self._previous = text
        return new

    def _guess_new_part(self, text: str) -> str:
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
        """Update the count of output tokens, which a backend gives either for each event or in total."""
        if count is None:
            return
        if count and len(self._counts) < _EVENTS_KEPT:
            self._counts.append(count)
        self._count_sum += count
        self._count_rises += count > self._last_count
        self._last_count = count
        self._highest_count = max(self._highest_count, count)
        in_total = self._cumulative_counts
        if in_total is None:
            rising = count > 0 and self._count_rises >= max(2, _RISING_SHARE * self.chunks)
            in_total = rising and self._count_sum != self.limit
        self.usage = self.usage._replace(output_tokens=self._highest_count if in_total else self._count_sum)


def _after(prompt: str, text: str) -> str:
    if text.startswith(prompt):
        return text[len(prompt) :]
    opening = _START_TOKENS.match(text)
    if opening and text.startswith(prompt, opening.end()):
        return text[opening.end() + len(prompt) :]
    return text


def _scalar(value: Any) -> Any:
    """Unwrap a single value. Outputs are tensors, so it may come inside lists."""
    while isinstance(value, list):
        value = value[0] if value else None
    return value
