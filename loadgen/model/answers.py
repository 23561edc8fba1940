"""What the checks make of an answer, and what they compare it with."""

from typing import Literal, NamedTuple

from loadgen.model.record import Record
from loadgen.model.request import Request

# What an inquest found. The first two are the server's failure.
Ruling = Literal["under_load", "for_good", "habit", "not_repeated"]
GUILTY: tuple[Ruling, ...] = ("under_load", "for_good")

Flaws = dict[str, str]  # by the name of a check, what it saw


class Tie(NamedTuple):
    """A step at which the idle server nearly chose another token. Places do not count white space."""

    start: int
    end: int
    rivals: tuple[str, ...]  # an empty one could be any


class IdleAnswer(NamedTuple):
    text: str
    ties: tuple[Tie, ...] = ()
    known: int = 0  # how much of the text came with logprobs
    is_vector: bool = False  # the text is an embedding, as JSON

    @property
    def is_exact(self) -> bool:
        """A difference from it can be told from rounding."""
        return bool(self.known) or self.is_vector


class Canary(NamedTuple):
    request: Request
    idle: IdleAnswer
    adapter: str | None = None  # it is asked in place of the model


class Heard(NamedTuple):
    """A request, and how it was answered."""

    request: Request
    record: Record
    flaws: Flaws
    text: str
