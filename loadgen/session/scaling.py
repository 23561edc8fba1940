"""`--workers auto`: if loadgen itself was the limit and cores were free, a trial is repeated with more processes."""

import os
from time import monotonic

import psutil

from loadgen.config.options import AUTO, Settings
from loadgen.errors import StopReason
from loadgen.model.judgement import Judgement
from loadgen.model.trial import RAMP_PHASES, SINGLE
from loadgen.store.trial import BUSY_CPU, TrialStats

_OUR_LIMITS = (StopReason.CLIENT_SATURATED, StopReason.LEVEL_NOT_REACHED, StopReason.IN_FLIGHT_CAP)
_LEAST_FREE_CORES = 0.4  # less would hardly pay for the coordinator
_MOST_GROWTH = 4  # times, at one go
_LONGEST_UNASKED_S = 300  # a longer run would overrun the time that was planned for it


class IdleCores:
    """Measures how many cores the machine has left unused since this was made."""

    def __init__(self) -> None:
        self._began = monotonic()
        self._idle_s = psutil.cpu_times().idle

    def mean(self) -> float:
        return float(psutil.cpu_times().idle - self._idle_s) / (monotonic() - self._began)


def more_workers(
    settings: Settings, trial_stats: TrialStats, judgement: Judgement, now: int, free_cores: float
) -> int | None:
    """Return how many workers to try again with, or None. `now` is the number of processes that sent this trial."""
    was_the_limit = (
        judgement.verdict == "inconclusive" and judgement.reason in _OUR_LIMITS and trial_stats.cpu >= BUSY_CPU
    )
    if not (was_the_limit and _may_repeat(settings, trial_stats)) or free_cores < _LEAST_FREE_CORES:
        return None
    count = min(now + max(1, round(free_cores)), _MOST_GROWTH * now, _usable_cores())
    return count if count > now else None


def _may_repeat(settings: Settings, trial_stats: TrialStats) -> bool:
    """A soak and a replay have a fixed time, and a run of a data file would go on with other rows."""
    if settings.ray or settings.workers not in (None, AUTO):
        return False
    if trial_stats.phase in RAMP_PHASES:
        return True
    is_brief = settings.workers == AUTO or trial_stats.seconds <= _LONGEST_UNASKED_S
    return trial_stats.phase == SINGLE and is_brief and not settings.data


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
