"""What every measured client is given, and what it gives back."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.harness import Cost, Ttft

PROMPT_TOKENS = 128


class Load(NamedTuple):
    streams: int
    gap_ms: float = 20  # between two tokens of a stream
    tokens: int = 200  # in an answer
    rounds: int = 4  # requests on each stream

    @property
    def requests(self) -> int:
        return self.streams * self.rounds


class Result(NamedTuple):
    cost: Cost
    ttft: Ttft | None  # as the client reported it, if it keeps time at all


Client = Callable[[str, Load], Result]  # given the server's URL
