"""A server whose truth is known, and how a verdict on it is graded."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, NamedTuple


class Verdict(NamedTuple):
    """In a case's truth, None marks a part that is not defined for it."""

    verdict: str
    depends_on: str | None = None
    level: int | None = None  # the first that fails
    check: str | None = None
    outcome: str | None = None

    def __str__(self) -> str:
        parts = [f"{name} {value}" for name, value in self._asdict().items() if name != "verdict" and value]
        return ", ".join([self.verdict, *parts])


HEALTHY = Verdict("passed")


def fails(
    depends_on: str | None = None, level: int | None = None, check: str | None = None, outcome: str | None = None
) -> Verdict:
    return Verdict("failed", depends_on, level, check, outcome)


class Simulated(NamedTuple):
    flags: str  # of `loadgen sim`


class Real(NamedTuple):
    command: Callable[[int], str]  # given a port


class Case(NamedTuple):
    name: str
    server: Simulated | Real
    command: str  # a function of the Python API
    options: Mapping[str, Any]
    truth: Verdict


class Grade(Enum):
    RIGHT = "right"
    MISS = "miss"
    FALSE_ALARM = "false alarm"
    INCONCLUSIVE = "inconclusive"
    MISNAMED = "misnamed"


def grade(truth: Verdict, given: Verdict) -> Grade:
    if given.verdict not in ("passed", "failed"):
        return Grade.INCONCLUSIVE
    if given.verdict != truth.verdict:
        return Grade.MISS if given.verdict == "passed" else Grade.FALSE_ALARM
    if all(wanted in (None, got) for wanted, got in zip(truth, given, strict=True)):
        return Grade.RIGHT
    return Grade.MISNAMED
