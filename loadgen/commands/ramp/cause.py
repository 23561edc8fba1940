"""Names the cause of a ramp's failure. Each cause has an experiment that only it passes.

`request`: one request fails alone. `history`: a low level fails after the same amount of work each time. `load`: a low
level passes a long hold, and the failing level fails again. `chance`: none of these.
"""

import math
from statistics import fmean
from typing import Literal, NamedTuple

from loadgen.commands.ramp.trials import Step, Trials
from loadgen.errors import StopReason
from loadgen.model.failure import Failure
from loadgen.model.trial import CONFIRM, HOLD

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
    """Send a failure's suspects again with little load. Return a conclusion only if one fails by itself."""
    if not failure.suspects:
        return None
    # Suspects go with no pauses, which at any higher level would be more load than so many people are.
    level = 1 if trials.ladder.thinks else max(1, min(passing, failure.level // _RESEND_ROUNDS))
    return await _single_out(trials, await trials.resend(failure.suspects, level))


async def diagnose(trials: Trials) -> Conclusion:
    """Find the cause where the level alone does not decide, by giving lower levels as much work."""
    work = max(step.work_done for step in trials.failures)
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
    """Return the chance that a fault that ignores the level would spare all requests below the lowest failure."""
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
    """A server that cannot be restarted may by now fail any request. So try one that it once served."""
    proof = trials.last_failure
    first = trials.steps[0]
    if not trials.steps[-1].fresh and not first.failed and await _always_fails(trials, first.first_index):
        return _HISTORY
    return Conclusion(
        StopReason.BOUNDARY_FOUND, "request", proof.occurrence.failure if proof and proof.occurrence else None
    )


async def _explain_hold(trials: Trials, hold: Step, requests: int) -> Conclusion | None:
    """A bad request also fails at the same place each time, as history does. But it needs nothing before it."""
    if not hold.suspects:
        return await _explain_miss(trials, hold, requests)
    resent = await trials.resend(hold.suspects, hold.level, fresh=True)
    if conclusion := await _single_out(trials, resent):
        return conclusion
    if resent.failed and hold.level > 1:
        return None
    return _HISTORY if await _fails_alike(trials, hold, requests) else None


async def _explain_miss(trials: Trials, hold: Step, requests: int) -> Conclusion | None:
    """Explain a missed SLO or error rate. A decaying server starts well and stays bad. Bad requests come and go."""
    started_well = any(not step.failed and step.level >= hold.level for step in trials.steps)
    if started_well and not hold.ended_well:
        return _HISTORY if await _fails_alike(trials, hold, requests) else None
    if hold.level == 1 and await _fails_alike(trials, hold, requests):
        return Conclusion(StopReason.BOUNDARY_FOUND, "request")
    return None


async def _fails_alike(trials: Trials, hold: Step, requests: int) -> bool:
    """Return True if the same requests make a fresh server fail at about the same place each time."""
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
    """`safe` passed a long hold. The cause is load if the lowest failure repeats, and `safe` was not just lucky."""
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
    """Count the requests from the lowest failing level up, and below it. Trials that failed as a whole do not count."""
    level = trials.lowest_failure.level
    above = sum(step.needed for step in trials.steps if step.level >= level)
    below = sum(step.needed for step in trials.steps if step.level < level)
    return (above if any(step.needed for step in trials.failures) else 0), below
