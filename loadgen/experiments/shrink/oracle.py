"""Does this case still fail the same way? Trials are slow and noisy, so it remembers and repeats."""

import math
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

from loadgen.model import Request

Case = tuple[Request, ...]
_MISS = 0.05  # the chance of taking a failing case for a passing one
_MOST_REPEATS = 20


@dataclass
class Score:
    attempts: int = 0
    reproduced: int = 0
    other: int = 0  # failed, but differently


class Oracle:
    """`send` runs a case once: True for the failure sought, False for a pass, None for any other failure."""

    def __init__(self, send: Callable[[Case], Awaitable[bool | None]], shape: Callable[[Request], Hashable]) -> None:
        self._send, self._shape = send, shape
        self._scores: dict[Hashable, Score] = {}
        self.repeats = 1

    def key(self, case: Case) -> Hashable:
        shapes = [self._shape(request) for request in case]
        return tuple(sorted(shapes, key=repr)) if is_burst(case) else tuple(shapes)

    def score(self, case: Case) -> Score:
        return self._scores.setdefault(self.key(case), Score())

    async def attempt(self, case: Case) -> bool:
        score, result = self.score(case), await self._send(case)
        score.attempts += 1
        score.reproduced += result is True
        score.other += result is None
        return result is True

    async def fails(self, case: Case, repeats: int | None = None) -> bool:
        score = self.score(case)
        while not score.reproduced and score.attempts < (repeats or self.repeats):
            await self.attempt(case)
        return bool(score.reproduced)

    def learn_rate(self, reproduced: int, attempts: int) -> bool:
        """Repeat enough for a failure this rare. True if that is more than before."""
        rate = max(reproduced, 0.5) / (attempts + 1)  # leaning low: a few attempts overstate it easily
        repeats = min(_MOST_REPEATS, math.ceil(math.log(_MISS) / math.log(1 - rate)))
        more, self.repeats = repeats > self.repeats, max(repeats, self.repeats)
        return more

    def forget(self) -> None:
        self._scores.clear()


def is_burst(case: Case) -> bool:
    return all(request.at == 0 and (request.ceiling or math.inf) >= len(case) for request in case)
