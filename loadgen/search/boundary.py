"""Find the first level at which the server fails, and whether the level is really the cause."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from loadgen.errors import StopReason
from loadgen.model.request import Source
from loadgen.model.trial import BISECT, CLIMB, CONFIRM, HOLD, RETEST, Phase, Trial, Wear
from loadgen.search.bench import Bench

Cause = Literal["load", "history", "chance", "request"]

_FIXED_TRIALS = 3  # beside bisection: the retest, and confirming each side
# A level that passed only because its trial was short must not pose as the safe side. So it gets
# several times the requests that any failure needed, and more if one came after the opening burst.
_MARGIN = 3
_MARGIN_AFTER_BURST = 8
_FEWEST_TO_CONFIRM = 24
_FEWEST_TO_HOLD = 16
_TOLERANT_DISCOUNT = 4  # where errors are allowed, the first of them says less of how soon a trial fails
_SAME_WEAR_FAILURES = 3  # two could be luck
_REPEATED = 3  # failures that show load to matter, even where the boundary wavers
_WEAR_SLACK = 0.15  # preflight and probes wear a server too, and not always alike


@dataclass(frozen=True)
class Ladder:
    """The levels to climb, and how to hold each."""

    levels: list[int]
    rounds: int = 3
    level_duration: float | None = None
    resolution: int = 1
    tolerates_errors: bool = False

    def trial(self, phase: Phase, level: int, at_least: int, fresh: bool) -> Trial:
        trial = Trial(phase=phase, concurrency=level, whole_conversations=True, fresh=fresh, stop_at_failure=True)
        if self.level_duration and phase != HOLD:
            trial.duration = self.level_duration
        elif self.rounds == 1 and phase != HOLD:  # one burst, never a closed loop
            trial.requests = level
        else:
            trial.requests = max(self.rounds * level, at_least)
        return trial


class Conclusion(NamedTuple):
    stop_reason: StopReason
    depends_on: Cause | None = None


class Forecast(NamedTuple):
    trials: int
    restarts: int


class _Step(NamedTuple):
    level: int
    failed: bool
    sent: int  # requests of this trial up to its first failure
    wear: Wear  # at that moment
    fresh: bool


def doubling(top: int) -> list[int]:
    return [*(1 << power for power in range((top - 1).bit_length())), top]


async def find_boundary(
    bench: Bench, source: Source, ladder: Ladder, on_narrowing: Callable[[Forecast], None]
) -> Conclusion:
    search = _Search(bench, source, ladder)
    low = 0
    for high in ladder.levels:
        if await search.fails(CLIMB, high):
            steps = ((high - low - 1) // ladder.resolution).bit_length()
            on_narrowing(Forecast(trials=steps + _FIXED_TRIALS, restarts=steps // 2 + _FIXED_TRIALS))
            return await search.narrow(low, high)
        low = high
    return Conclusion(StopReason.MAX_CONCURRENCY)


class _Search:
    def __init__(self, bench: Bench, source: Source, ladder: Ladder) -> None:
        self._bench = bench
        self._source = source
        self._ladder = ladder
        self._failures: list[_Step] = []

    async def fails(self, phase: Phase, level: int, at_least: int = 0, fresh: bool = False) -> bool:
        step = await self._step(phase, level, at_least, fresh)
        if step.failed:
            self._failures.append(step)
        return step.failed

    async def narrow(self, low: int, first: int) -> Conclusion:
        """`low` passed and `first` failed. Whatever does not fit a boundary between them goes to `_diagnose`."""
        if not await self.fails(RETEST, first, fresh=True):
            return await self._diagnose()
        low, high = await self._bisect(low, first)
        if high < first and not await self.fails(CONFIRM, high, fresh=True):
            return await self._diagnose()
        if not low:
            return await self._fails_alone()
        if await self.fails(CONFIRM, low, at_least=self._enough_to_trust()):
            return await self._diagnose()
        return Conclusion(StopReason.BOUNDARY_FOUND, "load")

    async def _step(self, phase: Phase, level: int, at_least: int, fresh: bool) -> _Step:
        result = (await self._bench.run(self._ladder.trial(phase, level, at_least, fresh), self._source)).decided()
        sent = result.end.sent
        if result.judgement.reason == "slo":  # the whole trial decided it, so its length says nothing about luck
            sent = 0
        if self._ladder.tolerates_errors:
            sent //= _TOLERANT_DISCOUNT
        return _Step(level, result.failed, sent, result.end.wear, result.start.fresh)

    async def _bisect(self, low: int, high: int) -> tuple[int, int]:
        # Until some level has passed there is no bracket, whatever the resolution.
        while high - low > (self._ladder.resolution if low else 1):
            middle = (low + high) // 2
            if await self.fails(BISECT, middle):
                high = middle
            else:
                low = middle
        return low, high

    def _enough_to_trust(self) -> int:
        needed = [step.sent * (_MARGIN_AFTER_BURST if step.sent > step.level else _MARGIN) for step in self._failures]
        return max(_FEWEST_TO_CONFIRM, *needed)

    async def _fails_alone(self) -> Conclusion:
        """Every trial sends the same lengths, so a request that fails by itself fails at the same place."""
        if len({step.sent for step in self._failures if step.level == 1}) == 1:
            return Conclusion(StopReason.BOUNDARY_FOUND, "request")
        return await self._diagnose()

    async def _diagnose(self) -> Conclusion:
        """The level does not decide it alone. See whether a lower one fails too, given as much work."""
        failures = self._failures
        level = max(1, min(step.level for step in failures) // 2)
        requests = max(_FEWEST_TO_HOLD, _MARGIN * max(step.wear.requests for step in failures))
        holds: list[_Step] = []
        while True:
            hold = await self._step(HOLD, level, requests, fresh=True)
            if not hold.failed and not holds and len(failures) >= _REPEATED:
                return Conclusion(StopReason.BOUNDARY_UNSTABLE, "load")
            if not hold.failed or not _fits_history(hold, failures, holds):
                return Conclusion(StopReason.NOT_REPEATED, "chance")
            holds.append(hold)
            if len(holds) + _as_worn(failures[0], hold) >= _SAME_WEAR_FAILURES:
                return Conclusion(StopReason.HISTORY, "history")


def _fits_history(hold: _Step, failures: list[_Step], holds: list[_Step]) -> bool:
    """Wear from before loadgen came is unknown, so only a failure after a known start can be too early."""
    if not hold.fresh:
        return False
    comparable = (step for step in (*failures, *holds) if step.fresh or step.wear.requests > hold.wear.requests)
    return all(_as_worn(step, hold) for step in comparable)


def _as_worn(one: _Step, other: _Step) -> bool:
    """About the same work, in requests or in tokens. A failure shows up to a level's worth of requests late."""
    higher = max(one, other, key=lambda step: step.wear.requests)
    slack = _WEAR_SLACK + higher.level / max(1, higher.wear.requests)
    return any(abs(a - b) <= slack * max(a, b) for a, b in zip(one.wear, other.wear, strict=True))
