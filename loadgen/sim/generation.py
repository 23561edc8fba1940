"""One request inside the engine, and the ways in which it can end badly."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any


class Refusal(Exception):
    """An error for the client. Each API words it in its own way."""

    def __init__(self, status: int, message: str) -> None:
        self.status = status
        self.message = message


class Cut(Exception):
    """End the answer early: cleanly, or by dropping the connection."""

    def __init__(self, cleanly: bool) -> None:
        self.cleanly = cleanly


class Flaw(Enum):
    """What a bug has done to one answer."""

    CUT = auto()
    DROPPED = auto()
    SHORT = auto()
    GARBAGE = auto()
    TURNED_AWAY = auto()


@dataclass(eq=False)
class Generation:
    words: list[str]
    prompt_tokens: int  # the words and the template
    max_tokens: int
    fields: dict[str, Any]  # as the client sent them
    turns: int = 1
    cached_tokens: int = 0
    made_tokens: int = 0
    flaw: Flaw | None = None
    error: Refusal | None = None
    script: list[str] = field(default_factory=list)  # words that the answer must begin with

    @property
    def reached_limit(self) -> bool:
        return self.made_tokens == self.max_tokens

    @property
    def structured(self) -> bool:
        """Whether the client asked for JSON."""
        return "response_format" in self.fields
