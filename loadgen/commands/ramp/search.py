"""Find the first level at which the server fails, on any axis. What fits no boundary goes to `diagnose`."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Literal, NamedTuple

from loadgen.commands.ramp.trials import Ladder, Step, Trials
from loadgen.errors import StopReason
from loadgen.model.executor import TrialExecutor
from loadgen.model.failure import Failure
from loadgen.model.request import Source
from loadgen.model.trial import BISECT, CLIMB, CONCURRENCY, CONFIRM, HOLD, RATE, RETEST, Forecast

# Name the cause of a ramp's failure. Each cause has an experiment that only it passes.


Cause = Literal["load", "history", "chance", "request"]

_LUCK = 0.002  # a cause is named once a random fault would look like it no more often than this
_LAST_LUCK = 0.02  # the same, when no more trials can be spent
_LUCK_ALONE = _LUCK / 4  # one search may try several requests by themselves
_MOST_TRIES_ALONE = 5  # a fault that hits 30% of requests fails all five once in 400 times
_FEWEST_TRIES_ALONE = 2
_CULPRITS = 2  # the request that failed, and the one before it
_RESEND_ROUNDS = 4  # hundreds of suspects one by one would take longer than the whole ramp

_FEWEST_TO_HOLD = 24
_HOLD_MARGIN = 3  # times the work after which the server failed
_HOLD_ROUNDS = 32  # a failure shows up to a round late, so this many place it within 3%
_DESCENT = 4  # after a hold that failed, the next has this many times less load
_FEWEST_HOLDS = 3  # two could be luck
_MOST_HOLDS = 7
_LEAST_ALIKE = 0.6  # below this, even the most holds could not rule out luck

_REPEATS = 3  # failures of a wavering level that are worth waiting for
_MOST_MISSES = 5  # trials of that level that may pass meanwhile
_REPEAT_MARGIN = 2  # times the requests that its failure needed


class Conclusion(NamedTuple):
    stop_reason: StopReason
    depends_on: Cause | None = None
    failure: Failure | None = None  # the one to show, where it is not simply the first at the lowest level


_LOAD = Conclusion(StopReason.BOUNDARY_UNSTABLE, "load")
_HISTORY = Conclusion(StopReason.HISTORY, "history")
_CHANCE = Conclusion(StopReason.NOT_REPEATED, "chance")


async def try_suspects(trials: Trials, failure: Step, passing: float) -> Conclusion | None:
    """Send a failure's suspects again with little load. Gives a conclusion only if one fails by itself."""
    if not failure.suspects:
        return None
    # Suspects go with no pauses, which at any higher level would be more load than so many people are.
    level = 1 if trials.ladder.thinks else max(1, min(passing, failure.level // _RESEND_ROUNDS))
    return await _single_out(trials, await trials.resend(failure.suspects, level))


async def diagnose(trials: Trials) -> Conclusion:
    """The level does not decide it alone. See whether lower ones fail too, given as much work."""
    work = max(step.wear for step in trials.failures)
    requests = max(_FEWEST_TO_HOLD, _HOLD_MARGIN * work)
    level = max(1, min(trials.lowest_failure.level // 2, work // _HOLD_ROUNDS))
    while True:  # each round that goes on has failed at a lower level than the one before
        hold = await trials.run(HOLD, level, requests, fresh=True)
        if not hold.failed:
            return await _load_or_chance(trials, level)
        if conclusion := await _explain_hold(trials, hold, requests):
            return conclusion
        if level == 1:
            return _CHANCE
        level = max(1, level // _DESCENT)


def _luck_of_load(trials: Trials) -> float:
    """How often a fault that ignores the level would spare all that was sent below the lowest failure."""
    above, below = _requests_above_and_below(trials)
    return math.pow(above / (above + below), len(trials.failures)) if above else 0.0


async def _single_out(trials: Trials, resent: Step) -> Conclusion | None:
    if resent.failed and resent.level > 1:
        resent = await trials.resend(resent.suspects, 1)
    for index in resent.suspects[:_CULPRITS]:
        if await _always_fails(trials, index):
            return await _blame_request(trials)
    return None


async def _always_fails(trials: Trials, index: int) -> bool:
    """The more often requests fail anyway, the more tries it takes to tell this one from the rest."""
    fair = [step for step in trials.steps if not step.phase.resent]
    rate = sum(step.failed for step in fair) / max(1, sum(step.sent for step in fair))
    for tries in range(1, _MOST_TRIES_ALONE + 1):
        if not (await trials.resend((index,), 1, fresh=True)).failed:
            return False
        if tries >= _FEWEST_TRIES_ALONE and rate**tries <= _LUCK_ALONE:
            break
    return True


async def _blame_request(trials: Trials) -> Conclusion:
    """A server that cannot be restarted may be too worn for any request. One that it once served tells."""
    proof = trials.last_failure
    first = trials.steps[0]
    if not trials.steps[-1].fresh and not first.failed and await _always_fails(trials, first.first_index):
        return _HISTORY
    return Conclusion(
        StopReason.BOUNDARY_FOUND, "request", proof.sighting.failure if proof and proof.sighting else None
    )


async def _explain_hold(trials: Trials, hold: Step, requests: int) -> Conclusion | None:
    """A request, or a mix of them, also fails at the same place each time. But it needs nothing before it."""
    if not hold.suspects:
        return await _explain_miss(trials, hold, requests)
    resent = await trials.resend(hold.suspects, hold.level, fresh=True)
    if conclusion := await _single_out(trials, resent):
        return conclusion
    if resent.failed and hold.level > 1:
        return None
    return _HISTORY if await _fails_alike(trials, hold, requests) else None


async def _explain_miss(trials: Trials, hold: Step, requests: int) -> Conclusion | None:
    """An SLO or an error rate was missed. A worn server starts well and stays bad; a bad request comes and goes."""
    started_well = any(not step.failed and step.level >= hold.level for step in trials.steps)
    if started_well and not hold.ended_well:
        return _HISTORY if await _fails_alike(trials, hold, requests) else None
    if hold.level == 1 and await _fails_alike(trials, hold, requests):
        return Conclusion(StopReason.BOUNDARY_FOUND, "request")
    return None


async def _fails_alike(trials: Trials, hold: Step, requests: int) -> bool:
    """Whatever wear is counted in, the same sequence at the same level uses up a fresh server at the same place."""
    places = [hold.sent] if hold.fresh else []
    while len(places) < _MOST_HOLDS:
        again = await trials.repeat(hold, HOLD, requests)
        if again.failed and not again.fresh:  # where loadgen cannot restart it, that failure may have done so
            again = await trials.repeat(hold, HOLD, requests)
        if not again.failed or not again.fresh:
            return False
        places.append(again.sent)
        # Random failures have no memory, so the earliest of k is this near their mean with this probability.
        alike = max(0, min(places) - hold.level) / fmean(places)
        luck = (1 - alike) ** (len(places) - 1)
        if alike < _LEAST_ALIKE:
            return False
        if len(places) >= _FEWEST_HOLDS and luck <= _LUCK:
            return True
    return False


async def _load_or_chance(trials: Trials, safe: float) -> Conclusion:
    """`safe` passed a long hold. It is load if the lowest failure repeats, and luck cannot have spared `safe`."""
    if not await _repeats(trials, trials.lowest_failure):
        return _CHANCE
    if _luck_of_load(trials) > _LUCK:
        above, below = _requests_above_and_below(trials)
        enough = above * (_LUCK ** (-1 / len(trials.failures)) - 1)  # the inverse of `_luck_of_load`
        if (await trials.run(HOLD, safe, math.ceil(enough) - below)).failed:
            return _CHANCE
    return _LOAD if _luck_of_load(trials) <= _LAST_LUCK else _CHANCE


async def _repeats(trials: Trials, failure: Step) -> bool:
    if failure.level == 1:  # there is no less load than this
        return False

    def times_failed() -> int:
        return sum(step.level == failure.level for step in trials.failures)

    misses = 0
    while times_failed() < _REPEATS and misses < _MOST_MISSES:
        # Which requests overlap is a matter of timing, unless they open a trial together.
        if failure.phase.resent or (misses % 2 and failure.suspects):
            again = await trials.resend(failure.suspects, failure.level, fresh=True)
        else:
            phase = HOLD if failure.phase == HOLD else CONFIRM
            again = await trials.repeat(failure, phase, _REPEAT_MARGIN * failure.needed)
        misses += not again.failed
    return times_failed() > 1


def _requests_above_and_below(trials: Trials) -> tuple[int, int]:
    """From the lowest failing level up, and under it. Trials that failed as a whole count for nothing."""
    level = trials.lowest_failure.level
    above = sum(step.needed for step in trials.steps if step.level >= level)
    below = sum(step.needed for step in trials.steps if step.level < level)
    return (above if any(step.needed for step in trials.failures) else 0), below


# Find the first level at which the server fails, on any axis. What fits no boundary goes to `diagnose`.


_FIXED_RESTARTS = 3  # beside bisection: for the retest, and to confirm each side
_FIXED_TRIALS = _FIXED_RESTARTS + 1  # the suspects are sent again too
# A level that passed only because its trial was short must not pose as the safe side. So it gets
# several times the requests that any failure needed, and more if one came after the opening burst.
_MARGIN = 3
_MARGIN_AFTER_BURST = 8
_FEWEST_TO_CONFIRM = 24
_FEWEST_LONG_TO_CONFIRM = 6  # on a length axis, where each may take minutes
_BEYOND_LUCK = 3  # failures
_MOST_BRACKETS = 6  # a boundary that sinks with every longer trial is wear, not noise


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
    """The bisection took an unsure level for a failing one, so the first that really fails is still to be found."""
    high = trials.lowest_failure.level
    low = max((step.level for step in trials.steps if step.unsure and step.level < high), default=0)
    while low and (middle := trials.ladder.middle(low, high)):
        if (await trials.run(BISECT, middle)).failed:
            high = middle
        else:
            low = middle


async def _confirm_passing(trials: Trials, level: float) -> Step | None:
    """None where it has had a full trial already, and only measures have failed."""
    has_full_size = trials.ladder.full_size(level) is not None
    if has_full_size and trials.thorough and trials.is_settled(level):
        if all(step.is_measured for step in trials.failures):
            return None
    return await trials.run(CONFIRM, level, at_least=_enough_to_trust(trials), full=True)


def _contradicts(trials: Trials, again: Step) -> bool:
    """A level that had failed has passed, and the noise of a measure does not explain it."""
    return not again.failed and not any(step.close for step in trials.steps if step.level == again.level)


def _took_more_samples(trials: Trials, miss: Step) -> bool:
    """It passed a short trial and missed in a full one. A server that had worn out would not end well."""
    noisy = miss.close or miss.ended_well or trials.ladder.axis is RATE
    return miss.unsure or (miss.is_measured and miss.full and noisy)


async def _explain(trials: Trials) -> Conclusion:
    """The experiments that tell causes apart lower the concurrency, so only that axis has them."""
    if trials.ladder.axis is CONCURRENCY:
        return await diagnose(trials)
    return Conclusion(StopReason.BOUNDARY_UNSTABLE)


def _enough_to_trust(trials: Trials) -> int:
    needed = [step.needed * (_MARGIN_AFTER_BURST if step.is_late else _MARGIN) for step in trials.failures]
    return max(_FEWEST_LONG_TO_CONFIRM if trials.ladder.axis.length else _FEWEST_TO_CONFIRM, *needed)


def _may_be_luck(trials: Trials) -> bool:
    """A limit shows in the opening burst. Later failures are what a random fault gives too."""
    failures = trials.failures
    return len(failures) < _BEYOND_LUCK and any(step.is_late for step in failures)


async def _fails_at_the_least(trials: Trials) -> Conclusion:
    """An SLO or an error rate has no suspects. It is the requests' doing if level 1 misses it alike each time."""
    ladder = trials.ladder
    if ladder.axis is not CONCURRENCY or trials.lowest_failure.level > 1:
        return Conclusion(StopReason.BELOW_RANGE)
    alone = [step for step in trials.failures if step.level == 1]
    if not any(step.suspects for step in alone) and len({step.needed for step in alone}) == 1:
        return Conclusion(StopReason.BOUNDARY_FOUND, "request")
    return await diagnose(trials)
