"""Sends the same requests again, and counts how often the same failure comes back."""

from collections.abc import AsyncIterator

from loadgen.model.executor import Executor
from loadgen.model.failure import Occurrence
from loadgen.model.request import Source
from loadgen.model.summary import ReplayCounts
from loadgen.model.trial import Trial


async def attempts(
    executor: Executor, trial: Trial, source: Source, wanted: Occurrence | None, times: int
) -> AsyncIterator[ReplayCounts]:
    """Yield the counts after each attempt, so that a run that is cut short has them too."""
    reproduced = others = 0
    for attempt in range(1, times + 1):
        seen = (await executor.run(trial, source)).decided().occurrence
        if seen and wanted and seen.reproduces(wanted):
            reproduced += 1
        elif seen:
            others += 1
        yield ReplayCounts(attempts=attempt, reproduced=reproduced, other_failures=others)
