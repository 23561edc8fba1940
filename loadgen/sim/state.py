"""The engine's condition: what triggers read, and what effects change."""

from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from loadgen.sim.cache import PrefixCache
from loadgen.sim.generation import Generation, Refusal


class Decay(NamedTuple):
    since: float
    rate: float  # the share of the idle time that each second adds


@dataclass
class State:
    window: int
    cache: PrefixCache = field(default_factory=PrefixCache)
    active: list[Generation] = field(default_factory=list)
    prompt_tokens: int = 0  # in flight
    admitted: int = 0
    hang_ups: int = 0
    early_hang_ups: int = 0  # those of them that came before the first token
    first_request_at: float | None = None
    death: Refusal | None = None  # what every request gets from now on
    hung: bool = False
    poisoned: bool = False
    slowdown: float = 1.0
    decay: Decay | None = None

    def age(self) -> float:
        """Seconds since the first request, so that the time spent waiting for a client does not count."""
        if self.first_request_at is None:
            return 0.0
        return monotonic() - self.first_request_at

    def neighbours(self, generation: Generation) -> list[Generation]:
        return [other for other in self.active if other is not generation]
