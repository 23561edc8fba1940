"""What a check is given, and what it is."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from loadgen.model.answers import IdleAnswer
from loadgen.model.format import Json
from loadgen.model.request import Request
from loadgen.protocols.answer import Answer, Choice


class Answered(NamedTuple):
    request: Request
    options: Json  # the fields of its body, less the prompt
    answer: Answer
    seed: int  # the run's, from which every request's marker follows
    idle: IdleAnswer | None = None  # what the idle server said, if it is a canary

    @property
    def choices(self) -> list[Choice]:
        return [choice for choice in self.answer.choices.values() if choice.begun]

    def texts(self) -> Iterator[str]:
        """The content, the reasoning and the tool calls of every choice."""
        for choice in self.answer.choices.values():
            for part in (choice.text, choice.reasoning, *(call.arguments for call in choice.calls.values())):
                if part:
                    yield part.decode(errors="replace")


class Check(NamedTuple):
    name: str
    find: Callable[[Answered], str | None]  # what it saw, or None for an answer that looks fine
    error: str  # of a request that it fails. It has no excerpt, so that one fault has one signature.
    outcome: str = "corrupted"
    sampled: bool = True  # an unlucky draw of tokens could explain it
    tied: bool = False  # so could a near tie that batching flipped
    certain: bool = False  # nothing healthy could, so it needs no inquest
    on_request: bool = False  # it is on only with --check-content
