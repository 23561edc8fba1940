"""All that a search sees of the world."""

from collections import deque
from collections.abc import Iterable
from typing import Protocol

from loadgen.model.request import Source
from loadgen.model.result import TrialResult
from loadgen.model.trial import Trial


class Bench(Protocol):
    @property
    def can_restart(self) -> bool:
        """Whether a trial can have a fresh server."""

    async def run(self, trial: Trial, source: Source) -> TrialResult:
        """Send it to a server that answers, probe what is left, and judge it. Raises if that cannot be done."""


class Recalling:
    """A search that is resumed takes the same path again, with the results that it already has."""

    def __init__(self, bench: Bench, earlier: Iterable[TrialResult]) -> None:
        self._bench = bench
        self._earlier = deque(earlier)

    @property
    def can_restart(self) -> bool:
        return self._bench.can_restart

    @property
    def caught_up(self) -> bool:
        return not self._earlier

    async def run(self, trial: Trial, source: Source) -> TrialResult:
        if self._earlier:
            result = self._earlier.popleft()
            if (result.start.phase, result.start.level) == (trial.phase.name, trial.level):
                return result
            self._earlier.clear()  # the path has forked, as it may in a run that another version began
        return await self._bench.run(trial, source)
