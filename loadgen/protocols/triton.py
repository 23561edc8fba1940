"""Triton's generate protocol. Every backend names its inputs differently."""

import json
import re
from typing import Any

import msgspec

from loadgen.model import Dialect, Json, Request
from loadgen.protocols.answer import Answer
from loadgen.protocols.bodies import flatten, prompt_text
from loadgen.protocols.faults import find_fault

_MINIMUMS = ("min_tokens", "min_length", "sampling_param_min_tokens", "sampling_param_ignore_eos")
_SWITCHES = (
    "exclude_input_in_output",
    "sampling_param_exclude_input_from_output",
    "return_finish_reason",
    "return_num_input_tokens",
    "return_num_output_tokens",
)
_RENAMED = {"seed": "random_seed", "stop": "stop_words"}


def takes_sampling_string(dialect: Dialect) -> bool:
    """The vLLM backend: all options travel in one JSON string."""
    return "sampling_parameters" in dialect.inputs and "max_tokens" not in dialect.inputs


def force_field(dialect: Dialect) -> str | None:
    if takes_sampling_string(dialect):
        return "ignore_eos"
    return next((name for name in _MINIMUMS if name in dialect.inputs), None)


def build(request: Request, dialect: Dialect, stream: bool) -> Json:
    inputs = dialect.inputs
    body: Json = {"text_input": flatten(request.messages)}
    body |= {name: True for name in _SWITCHES if name in inputs}
    body |= {name: "" for name in ("bad_words", "stop_words") if inputs.get(name)}
    body |= {name: stream for name in ("stream", "streaming") if name in inputs}
    options: Json = {"max_tokens": request.output_tokens or 256}  # required by most models
    if request.forced and (field := dialect.force_field):
        options[field] = True if field.endswith("ignore_eos") else request.output_tokens
    options |= request.params
    if takes_sampling_string(dialect):
        body |= {name: options.pop(name) for name in list(options) if name in inputs}
        return {"sampling_parameters": json.dumps(options)} | body
    return body | {_input_name(name, inputs): value for name, value in options.items()}


def _input_name(option: str, inputs: dict[str, bool]) -> str:
    # The prefixed name comes first: the LLM API model's plain `stop` input cancels a request.
    names = (f"sampling_param_{option}", option, _RENAMED.get(option))
    return next((name for name in names if name and name in inputs), option)


class TritonAnswer(Answer):
    needs_finish = False

    def __init__(self, body: bytes) -> None:
        super().__init__()
        self._body = body
        self._prompt: str | None = None
        self._previous = ""
        self._growing = 0  # events in a row that each began with the one before
        self._count_sum = self._last_count = self._count_rises = 0

    def read(self, data: bytes, at: float) -> bool:
        """Take one event or a whole body. False if it is JSON of some other protocol."""
        if data == b"[DONE]":  # from a gateway
            return True
        event = msgspec.json.decode(data, type=dict)
        if fault := find_fault(event):
            self.fault = self.fault or fault
            return True
        if "text_output" not in event:
            return "model_name" in event
        if (finish := _scalar(event.get("finish_reason"))) not in (None, "", "None"):
            self.finish = str(finish)
        self.input_tokens = self.count(_scalar(event.get("num_input_tokens"))) or self.input_tokens
        self._count_output(self.count(_scalar(event.get("num_output_tokens"))))
        whole = str(_scalar(event["text_output"]) or "")
        text = self._without_echo(whole)
        if text or not whole:
            self.add(self._new_part(text), at)
        return True

    def _without_echo(self, text: str) -> str:
        if self._prompt is None:
            self._prompt = prompt_text(self._body).strip()
        prompt = self._prompt
        if not prompt or len(text) < len(prompt) or (self.chunks and not self._growing):
            return text
        echo = re.match(r"(<[^>]{1,40}>)*\s*", text)  # a start token may come first
        start = echo.end() if echo and not text.startswith(prompt) else 0
        return text[start + len(prompt) :] if text.startswith(prompt, start) else text

    def _new_part(self, text: str) -> str:
        """BLS and the LLM API model send all the text so far in every event."""
        previous, self._previous = self._previous, text
        if self._growing >= 3 and len(text) >= len(previous) - 4:
            return text[len(previous) :]
        if self._growing == len(self.stamps) and len(text) > len(previous) and text.startswith(previous):
            self._growing += 1
            if self._growing == 3:  # too many for chance: the first two were cumulative as well
                self.text = bytearray(previous.encode())
                return text[len(previous) :]
        elif text:
            self._growing = 0
        return text

    def _count_output(self, count: int | None) -> None:
        """Backends count per event or in total. A total rises with nearly every event."""
        if count is None:
            return
        self._count_sum += count
        self._count_rises += count > self._last_count
        self._last_count = count
        in_total = count > 0 and self._count_rises >= max(2, 0.9 * self.chunks)
        self.output_tokens = count if in_total else self._count_sum


def _scalar(value: Any) -> Any:
    while isinstance(value, list):
        value = value[0] if value else None
    return value
