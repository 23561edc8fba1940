"""What a check is given, and what it is."""

from collections.abc import Callable
from typing import NamedTuple

from loadgen.model.request import Request


class Answered(NamedTuple):
    request: Request
    text: str
    finish: str | None
    seed: int  # the run's, from which every request's marker follows


class Check(NamedTuple):
    name: str  # a warning is stored as `name: evidence`
    find: Callable[[Answered], str | None]  # the evidence, or None for an answer that looks fine
    outcome: str | None = None  # what a wrong answer becomes. With none, it is only a warning.
