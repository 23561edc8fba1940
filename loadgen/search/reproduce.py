"""Send the same requests again, and see whether the same failure comes back."""

from collections import Counter
from collections.abc import AsyncIterator
from typing import Literal

from loadgen.model.failure import Sighting
from loadgen.model.request import Source
from loadgen.model.result import TrialResult
from loadgen.model.summary import ReplayCounts
from loadgen.model.trial import Trial
from loadgen.search.bench import Bench

Likeness = Literal["same", "other", "passed"]


def likeness(result: TrialResult, wanted: Sighting | None) -> Likeness:
    seen = result.decided().sighting
    if not seen:
        return "passed"
    return "same" if wanted and seen.shows(wanted) else "other"


async def attempts(
    bench: Bench, trial: Trial, source: Source, wanted: Sighting | None, times: int
) -> AsyncIterator[ReplayCounts]:
    """The counts after each attempt, so that a run cut short has them too."""
    seen: Counter[Likeness] = Counter()
    for _ in range(times):
        seen[likeness(await bench.run(trial, source), wanted)] += 1
        yield ReplayCounts(attempts=seen.total(), reproduced=seen["same"], other_failures=seen["other"])
