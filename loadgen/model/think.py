"""How long a user pauses. Each draw has a generator of its own, so it shifts no other draw of the run."""

import math
import random
from typing import NamedTuple

from loadgen.model.request import BLOCK


class ThinkTime(NamedTuple):
    """Uniform between two numbers of seconds."""

    low: float
    high: float

    @property
    def mean(self) -> float:
        return (self.low + self.high) / 2

    def pause(self, seed: int, index: int, turn: int) -> float:
        """Before that turn of a request. Turn 0 stands for the pause after the whole conversation."""
        return random.Random(f"think {seed} {index % BLOCK} {turn}").uniform(self.low, self.high)

    def arrival(self, seed: int, user: int, users: int) -> float:
        """When a user first sends. Each has its own slice of the spread, and the first starts the trial at once."""
        if not user:
            return 0.0
        jitter = random.Random(f"arrive {seed} {user}").uniform(-1 / 2, 1 / 2)
        return self._rest_of_pause((user + jitter) / users)

    def _rest_of_pause(self, quantile: float) -> float:
        """What is left of a pause that is met at a random moment. Starting so gives the steady rate from the first."""
        seconds = quantile * self.mean
        if seconds <= self.low:
            return seconds
        return self.high - math.sqrt(2 * (self.high - self.low) * (self.mean - seconds))
