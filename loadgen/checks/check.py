"""What a check is given, and what it is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from loadgen.model.answers import IdleAnswer
from loadgen.model.format import Json
from loadgen.model.request import Request
from loadgen.protocols.answer import Answer, Choice
from loadgen.protocols.protocol import Content


@dataclass
class Answered:
    request: Request
    options: Json  # the fields of its body, less the prompt
    answer: Answer
    seed: int  # the run's, from which every request's marker follows
    idle: IdleAnswer | None = None  # what the idle server said, if it is a canary

    @cached_property
    def choices(self) -> list[Choice]:
        return [choice for choice in self.answer.choices.values() if choice.begun]

    @cached_property
    def texts(self) -> list[str]:
        """The content, the reasoning and the tool calls of every choice."""
        parts = []
        for choice in self.answer.choices.values():
            parts += [choice.text, choice.reasoning, *(call.arguments for call in choice.calls.values())]
        return [part.decode(errors="replace") for part in parts if part]


class Check(NamedTuple):
    name: str  # a form of a check, with habits of its own, is `check/form`
    find: Callable[[Answered], str | None]  # what it saw, or None for an answer that looks fine
    error: str  # of a request that it fails. It has no excerpt, so that one fault has one signature.
    outcome: str = "corrupted"
    sampled: bool = True  # an unlucky draw of tokens could explain it
    tied: bool = False  # so could a near tie that batching flipped
    certain: bool = False  # nothing healthy could, so it needs no inquest
    on_request: bool = False  # it is on only with --check-content
    reads: tuple[Content, ...] = ("text",)
    unless_forced: bool = False  # where lengths can be forced, the reader finds the same fault for certain
    judges_canaries: bool = False  # every canary passes it when idle. One may well fail another check, by looping.
