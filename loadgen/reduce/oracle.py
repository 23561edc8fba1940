"""Does this case still fail the same way? Trials are slow and noisy, so it remembers and repeats."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass, replace
from typing import Literal

from loadgen.model.executor import Executor, TrialResult
from loadgen.model.failure import Occurrence
from loadgen.model.finding import Instead
from loadgen.model.request import Source
from loadgen.model.summary import ReplayCounts
from loadgen.model.trial import CANDIDATE, Trial
from loadgen.reduce.case import Case, is_burst, shape
from loadgen.reduce.quotes import without_quotes
from loadgen.workload.recorded import Script

# Send the same requests again, and see whether the same failure comes back.


Likeness = Literal["same", "other", "passed"]


def likeness(result: TrialResult, wanted: Occurrence | None) -> Likeness:
    seen = result.decided().sighting
    if not seen:
        return "passed"
    return "same" if wanted and seen.reproduces(wanted) else "other"


async def attempts(
    executor: Executor, trial: Trial, source: Source, wanted: Occurrence | None, times: int
) -> AsyncIterator[ReplayCounts]:
    """The counts after each attempt, so that a run cut short has them too."""
    seen: Counter[Likeness] = Counter()
    for _ in range(times):
        seen[likeness(await executor.run(trial, source), wanted)] += 1
        yield ReplayCounts(attempts=seen.total(), reproduced=seen["same"], other_failures=seen["other"])


# Does this case still fail the same way? Trials are slow and noisy, so it remembers and repeats.


_MISS = 0.05  # the chance of taking a failing case for a passing one
_MOST_REPEATS = 20  # a rarer failure would take the whole budget for a few candidates
_NEVER = 0.5  # a failure that did not come is counted as half of one

OnTrial = Callable[[TrialResult, Case, Likeness], None]


@dataclass
class Score:
    attempts: int = 0
    reproduced: int = 0
    other: int = 0  # failed, but differently
    fresh: int = 0  # reproductions on a server that had just started

    @property
    def always(self) -> bool:
        return self.reproduced == self.attempts

    @property
    def instead(self) -> Instead:
        """What a case did that never reproduced."""
        return "other" if self.other else "pass"


class Oracle:
    def __init__(self, executor: Executor, wanted: Occurrence, on_trial: OnTrial, fresh: bool) -> None:
        self.repeats = 1
        self.fresh = fresh  # restart before every trial, because history matters
        self.other: Occurrence | None = None  # the last failure that was a different one
        self._executor = executor
        self._wanted = wanted
        self._on_trial = on_trial
        self._scores: dict[Hashable, Score] = {}
        self._proofs: dict[Hashable, TrialResult] = {}

    @property
    def wanted(self) -> Occurrence:
        return self._wanted

    @property
    def can_restart(self) -> bool:
        return self._executor.can_restart

    def score(self, case: Case) -> Score:
        return self._scores.setdefault(_key(case), Score())

    def proof(self, case: Case) -> TrialResult | None:
        """The last trial in which it failed as wanted."""
        return self._proofs.get(_key(case))

    async def attempt(self, case: Case, fresh: bool = False) -> bool:
        trial = Trial(phase=CANDIDATE, requests=len(case), max_in_flight=len(case), fresh=self.fresh or fresh)
        result = await self._executor.run(trial, Script(case))
        seen = without_quotes(result, self._wanted)
        how = likeness(replace(result, sighting=seen), self._wanted)
        score = self.score(case)
        score.attempts += 1
        if how == "other":
            score.other += 1
            self.other = result.sighting
        elif seen:
            score.reproduced += 1
            score.fresh += result.start.fresh
            self._wanted = self._wanted.completed_by(seen)
            self._proofs[_key(case)] = result
        self._on_trial(result, case, how)
        return how == "same"

    async def fails(self, case: Case, repeats: int | None = None) -> bool:
        score = self.score(case)
        while not score.reproduced and score.attempts < (repeats or self.repeats):
            await self.attempt(case)
        return bool(score.reproduced)

    def learn_rate(self, score: Score) -> bool:
        """Repeat enough for a failure this rare. True if that is more than before."""
        rate = max(score.reproduced, _NEVER) / (score.attempts + 1)  # leaning low: a few attempts overstate it easily
        repeats = min(_MOST_REPEATS, math.ceil(math.log(_MISS) / math.log(1 - rate)))
        if repeats <= self.repeats:
            return False
        self.repeats = repeats
        return True

    def start_afresh(self) -> None:
        """What a worn server showed no longer counts."""
        self.fresh = True
        self.repeats = 1
        self._scores.clear()


def _key(case: Case) -> Hashable:
    """The requests of a burst have no order."""
    shapes = [shape(request) for request in case]
    if is_burst(case):
        shapes.sort(key=repr)
    return tuple(shapes)
