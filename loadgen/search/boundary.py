"""Find the first level at which the server fails. Whatever does not fit a sharp boundary goes to `diagnose`."""

from collections.abc import Callable
from typing import NamedTuple

from loadgen.errors import StopReason
from loadgen.model.request import Source
from loadgen.model.trial import BISECT, CLIMB, CONFIRM, RETEST
from loadgen.search.bench import Bench
from loadgen.search.cause import Conclusion, diagnose, try_suspects
from loadgen.search.trials import Ladder, Step, Trials

_FIXED_RESTARTS = 3  # beside bisection: for the retest, and to confirm each side
_FIXED_TRIALS = _FIXED_RESTARTS + 1  # the suspects are sent again too
# A level that passed only because its trial was short must not pose as the safe side. So it gets
# several times the requests that any failure needed, and more if one came after the opening burst.
_MARGIN = 3
_MARGIN_AFTER_BURST = 8
_FEWEST_TO_CONFIRM = 24
_BEYOND_LUCK = 3  # failures


class Forecast(NamedTuple):
    trials: int
    restarts: int


def doubling(top: int) -> list[int]:
    return [*(1 << power for power in range((top - 1).bit_length())), top]


async def find_boundary(
    bench: Bench, source: Source, ladder: Ladder, on_narrowing: Callable[[Forecast], None]
) -> Conclusion:
    trials = Trials(bench, source, ladder)
    low = 0
    for high in ladder.levels:
        step = await trials.run(CLIMB, high)
        if step.failed:
            steps = ((high - low - 1) // ladder.resolution).bit_length()
            on_narrowing(Forecast(trials=steps + _FIXED_TRIALS, restarts=steps // 2 + _FIXED_RESTARTS))
            return await _narrow(trials, low, step)
        low = high
    return Conclusion(StopReason.MAX_CONCURRENCY)


async def _narrow(trials: Trials, low: int, first: Step) -> Conclusion:
    """`low` passed and `first` failed."""
    retest = await trials.run(RETEST, first.level, fresh=True)
    if conclusion := await try_suspects(trials, first, low):
        return conclusion
    if not retest.failed or trials.lowest_failure.level < first.level:
        return await diagnose(trials)
    low, high = await _bisect(trials, low, first.level)
    if high < first.level and not (await trials.run(CONFIRM, high, fresh=True)).failed:
        return await diagnose(trials)
    if not low:
        return await _fails_without_load(trials)
    if _may_be_luck(trials) and not (await trials.run(CONFIRM, high, fresh=True)).failed:
        return await diagnose(trials)
    if (await trials.run(CONFIRM, low, at_least=_enough_to_trust(trials))).failed:
        return await diagnose(trials)
    return Conclusion(StopReason.BOUNDARY_FOUND, "load")


async def _bisect(trials: Trials, low: int, high: int) -> tuple[int, int]:
    # Until some level has passed there is no bracket, whatever the resolution.
    while high - low > (trials.ladder.resolution if low else 1):
        middle = (low + high) // 2
        if (await trials.run(BISECT, middle)).failed:
            high = middle
        else:
            low = middle
    return low, high


def _enough_to_trust(trials: Trials) -> int:
    needed = [step.needed * (_MARGIN_AFTER_BURST if step.needed > step.level else _MARGIN) for step in trials.failures]
    return max(_FEWEST_TO_CONFIRM, *needed)


def _may_be_luck(trials: Trials) -> bool:
    """A limit shows in the opening burst. Later failures are what a random fault gives too."""
    failures = trials.failures
    return len(failures) < _BEYOND_LUCK and any(step.needed > step.level for step in failures)


async def _fails_without_load(trials: Trials) -> Conclusion:
    """An SLO or an error rate has no suspects. It is the requests' doing if level 1 misses it alike each time."""
    alone = [step for step in trials.failures if step.level == 1]
    if not any(step.suspects for step in alone) and len({step.needed for step in alone}) == 1:
        return Conclusion(StopReason.BOUNDARY_FOUND, "request")
    return await diagnose(trials)
