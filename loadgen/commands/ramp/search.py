"""Finds the first level at which the server fails: climb, retest, bisect, and confirm both sides.

A failure that fits no single level goes to `cause.py`.
"""

import math
from collections.abc import Callable

from loadgen.commands.ramp.cause import Conclusion, diagnose, try_suspects
from loadgen.commands.ramp.levels import Ladder
from loadgen.commands.ramp.trials import Step, Trials
from loadgen.errors import StopReason
from loadgen.model.executor import TrialExecutor
from loadgen.model.request import Source
from loadgen.model.trial import BISECT, CLIMB, CONCURRENCY, CONFIRM, RATE, RETEST, Forecast

_FIXED_RESTARTS = 3  # beside bisection: for the retest, and to confirm each side
_FIXED_TRIALS = _FIXED_RESTARTS + 1  # the suspects are sent again too
# A level that passed only because its trial was short must not pose as the safe side. So it gets
# several times the requests that any failure needed, and more if one came after the opening burst.
_MARGIN = 3
_MARGIN_AFTER_BURST = 8
_FEWEST_TO_CONFIRM = 24
_FEWEST_LONG_TO_CONFIRM = 6  # on a length axis, where each may take minutes
_BEYOND_LUCK = 3  # failures
_MOST_BRACKETS = 6  # a boundary that sinks with every longer trial comes from the work done, not from noise


async def find_boundary(
    executor: TrialExecutor, source: Source, ladder: Ladder, on_narrowing: Callable[[Forecast], None]
) -> Conclusion:
    trials = Trials(executor, source, ladder)
    for level in ladder.levels:
        step = await trials.run(CLIMB, level)
        if step.passed and level == ladder.levels[-1] and not trials.is_settled(level):
            step = await trials.run(CONFIRM, level, full=True)
        if step.failed:
            on_narrowing(_forecast(ladder, trials.passing_below(level), level))
            return await _narrow(trials, step)
    return Conclusion(StopReason.MAX_CONCURRENCY if ladder.axis is CONCURRENCY else StopReason.RANGE_ENDED)


def _forecast(ladder: Ladder, low: float, high: float) -> Forecast:
    steps = (math.ceil((high - low) / ladder.width(low or high)) - 1).bit_length()
    return Forecast(trials=steps + _FIXED_TRIALS, restarts=steps // 2 + _FIXED_RESTARTS)


async def _narrow(trials: Trials, first: Step) -> Conclusion:
    retest = await trials.run(RETEST, first.level, fresh=True)
    if conclusion := await try_suspects(trials, first, trials.passing_below(first.level)):
        return conclusion
    if _contradicts(trials, retest) or trials.lowest_failure.level < first.level:
        return await _explain(trials)
    trials.thorough = trials.ladder.axis is RATE and first.is_measured  # a short trial shows only a gross overload
    high = first.level
    for _ in range(_MOST_BRACKETS):
        low, high = await _bisect(trials, trials.passing_below(high), high)
        await _bisect_above_doubt(trials)
        lowest = trials.lowest_failure.level
        if lowest < first.level and _contradicts(trials, await trials.run(CONFIRM, lowest, fresh=True)):
            break
        if not low:
            return await _fails_at_the_least(trials)
        if _may_be_luck(trials) and not (await trials.run(CONFIRM, lowest, fresh=True)).failed:
            break
        passing = await _confirm_passing(trials, low)
        if not passing or passing.passed:
            return Conclusion(StopReason.BOUNDARY_FOUND, "load")
        if not (passing.is_cut or _took_more_samples(trials, passing)):  # a small cut shows only beside a large one
            break
        high = low
        trials.thorough = True
    return await _explain(trials)


async def _bisect(trials: Trials, low: float, high: float) -> tuple[float, float]:
    while middle := trials.ladder.middle(low, high):
        if (await trials.run(BISECT, middle)).passed:
            low = middle
        else:
            high = middle
    return low, high


async def _bisect_above_doubt(trials: Trials) -> None:
    """The bisection took a level that was too close to call for a failing one. Find the first that really fails."""
    high = trials.lowest_failure.level
    low = max((step.level for step in trials.steps if step.unsure and step.level < high), default=0)
    while low and (middle := trials.ladder.middle(low, high)):
        if (await trials.run(BISECT, middle)).failed:
            high = middle
        else:
            low = middle


async def _confirm_passing(trials: Trials, level: float) -> Step | None:
    """Give the passing level a long trial. Return None if it has had one, and only SLOs or backlogs have failed."""
    has_full_size = trials.ladder.full_size(level) is not None
    if has_full_size and trials.thorough and trials.is_settled(level):
        if all(step.is_measured for step in trials.failures):
            return None
    return await trials.run(CONFIRM, level, at_least=_enough_to_trust(trials), full=True)


def _contradicts(trials: Trials, again: Step) -> bool:
    """Return True if a level that had failed has now passed, and noise does not explain it."""
    return not again.failed and not any(step.close for step in trials.steps if step.level == again.level)


def _took_more_samples(trials: Trials, miss: Step) -> bool:
    """Return True if it missed only because a full trial sees more. A server that had decayed would not end well."""
    noisy = miss.close or miss.ended_well or trials.ladder.axis is RATE
    return miss.unsure or (miss.is_measured and miss.full and noisy)


async def _explain(trials: Trials) -> Conclusion:
    """Only the concurrency axis has causes, since the experiments that tell them apart lower the concurrency."""
    if trials.ladder.axis is CONCURRENCY:
        return await diagnose(trials)
    return Conclusion(StopReason.BOUNDARY_UNSTABLE)


def _enough_to_trust(trials: Trials) -> int:
    needed = [step.needed * (_MARGIN_AFTER_BURST if step.is_late else _MARGIN) for step in trials.failures]
    return max(_FEWEST_LONG_TO_CONFIRM if trials.ladder.axis.length else _FEWEST_TO_CONFIRM, *needed)


def _may_be_luck(trials: Trials) -> bool:
    """A true limit shows in the opening burst. A few later failures could also be random."""
    failures = trials.failures
    return len(failures) < _BEYOND_LUCK and any(step.is_late for step in failures)


async def _fails_at_the_least(trials: Trials) -> Conclusion:
    """The lowest level fails. If it misses an SLO or an error rate alike each time, the requests are the cause."""
    ladder = trials.ladder
    if ladder.axis is not CONCURRENCY or trials.lowest_failure.level > 1:
        return Conclusion(StopReason.BELOW_RANGE)
    alone = [step for step in trials.failures if step.level == 1]
    if not any(step.suspects for step in alone) and len({step.needed for step in alone}) == 1:
        return Conclusion(StopReason.BOUNDARY_FOUND, "request")
    return await diagnose(trials)
