"""The trials of a ramp: how each is sent, and what they have shown so far."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from loadgen.errors import StopReason
from loadgen.model.executor import TrialExecutor, TrialResult
from loadgen.model.judgement import KeptWaiting, SloBlurred, SloBunched, SloMissed
from loadgen.model.record import BLAMELESS
from loadgen.model.request import BLOCK, Request, Skipped, Source
from loadgen.model.trial import CONCURRENCY, HOLD, RATE, RESEND, Axis, Phase, Trial

# The levels of a ramp, and what a trial at each of them is.


_NEAR = 1.25  # the first step from a level that was given as a hint
_RATE_DIGITS = (2, 3, 4, 6)  # the roundest that lies well inside the bracket
_INSIDE = 0.15  # of the bracket's width, from its middle
# A rate is held for so many requests and so many idle latencies. A long trial shows an overload of about 4%.
_SHORT_RATE = (24, 8)
_FULL_RATE = (400, 60)


@dataclass(frozen=True)
class Ladder:
    levels: list[float]  # to climb
    rounds: int = 3
    level_duration: float | None = None
    resolution: float = 1
    tolerates_errors: bool = False
    axis: Axis = CONCURRENCY
    least: float = 1  # no bisection goes lower
    share: float = 0.0  # a resolution as a share of the level, where that is coarser
    hinted: bool = False  # the boundary is likely near the first level
    enough: int = 0  # requests, for the percentiles of the SLOs
    users: int = 1  # on a length axis
    thinks: bool = False  # its users pause
    arrivals: str = "poisson"
    idle_latency_s: float = 0.0

    def trial(self, phase: Phase, level: float, at_least: int, fresh: bool, full: bool = False) -> Trial:
        """Unless `full`, it is short, and a miss that luck could explain decides nothing."""
        trial = Trial(phase=phase, whole_conversations=True, fresh=fresh, stop_at_failure=True)
        if self.axis is RATE:
            trial.rate = level
            trial.arrivals = self.arrivals
        else:
            trial.concurrency = self.in_flight(level)
            trial.length = int(level) if self.axis.length else None
        if phase == RESEND:
            trial.requests = at_least
            return trial
        full_size = self.full_size(level)
        if full and full_size:
            trial.requests = max(self._usual_size(level), at_least, full_size)
            trial.decisive_from = self._usual_size(level)
            return trial
        trial.full_size = full_size if phase != HOLD else None
        if self.level_duration and phase != HOLD:
            trial.duration = self.level_duration
        elif self._is_one_burst and phase != HOLD:
            trial.requests = trial.concurrency
        else:
            trial.requests = max(self._usual_size(level), at_least)
        return trial

    def full_size(self, level: float) -> int | None:
        """The requests that it takes to judge a level as a whole. None where nothing is judged so."""
        if self.axis is RATE:
            by_duration = math.ceil(level * (self.level_duration or 0))
            return max(self.enough, by_duration or self._rate_size(level, *_FULL_RATE))
        return None if self._is_one_burst else self.enough or None

    def in_flight(self, level: float) -> int:
        if self.axis is RATE:
            return math.ceil(level * self.idle_latency_s) or 1
        return self.users if self.axis.length else int(level)

    def middle(self, low: float, high: float) -> float | None:
        """The next level to try, where `low` is 0 until one has passed. None once the bracket is narrow enough."""
        if not low:
            lower = high / _NEAR if self.hinted else high / 2
            return max(self.least, self._rounded(lower, 0, high)) if high > self.least else None
        if high - low <= self.width(low):
            return None
        return self._rounded((low + high) / 2, low, high)

    def width(self, level: float) -> float:
        return max(self.resolution, self.share * level)

    @property
    def _is_one_burst(self) -> bool:
        """And never a closed loop."""
        return self.rounds == 1 and self.axis is not RATE

    def _usual_size(self, level: float) -> int:
        if self.axis is RATE:
            return self._rate_size(level, *_SHORT_RATE)
        return self.rounds * self.in_flight(level)

    def _rate_size(self, rate: float, requests: int, latencies: int) -> int:
        return max(requests, math.ceil(latencies * rate * self.idle_latency_s))

    def _rounded(self, level: float, low: float, high: float) -> float:
        if self.axis.whole:
            return math.floor(level)
        rounder = (float(f"{level:.{digits}g}") for digits in _RATE_DIGITS)
        return next((each for each in rounder if abs(each - level) <= _INSIDE * (high - low)), level)


def doubling(top: float, first: float = 1) -> list[float]:
    levels = []
    while first < top:
        levels.append(first)
        first *= 2
    return [*levels, top]


def from_hint(hint: float, top: float, axis: Axis) -> list[float]:
    above = math.ceil(_NEAR * hint) if axis.whole else float(f"{_NEAR * hint:.3g}")
    return [hint, *doubling(top, above)] if hint < top else [top]


class ResumedExecutor:
    """A search that is resumed takes the same path again, with the results that it already has."""

    def __init__(self, executor: TrialExecutor, earlier: Iterable[TrialResult]) -> None:
        self._executor = executor
        self._earlier = deque(earlier)

    @property
    def can_restart(self) -> bool:
        return self._executor.can_restart

    @property
    def caught_up(self) -> bool:
        return not self._earlier

    async def run(self, trial: Trial, source: Source) -> TrialResult:
        if self._earlier:
            result = self._earlier.popleft()
            if (result.start.phase, result.start.level) == (trial.phase.name, trial.level):
                return result
            self._earlier.clear()  # the path has forked, as it may in a run that another version began
        return await self._executor.run(trial, source)


# Which requests may have caused a failure, and how to send them again.
#
# A source is a function of the index, so an index is all that need be kept. A request that is sent again
# keeps its own: its bytes are the same, and a data file's place does not move.


_ROUNDS_GUESSED = 3  # with no record of what overlapped, the last rounds are taken to have


@dataclass(frozen=True)
class Picked:
    """These requests of a source, in this order."""

    source: Source
    indexes: tuple[int, ...]

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request]:
        mine = self.indexes[part::parts]
        found = _find(self.source, set(mine))
        return (found[index] for index in mine if index in found)


@dataclass(frozen=True)
class Rewound:
    """A source from a place that it has passed before."""

    source: Source
    position: int

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request | Skipped]:
        items = self.source.requests(first - first % BLOCK + self.position, part, parts)
        return (item for item in items if isinstance(item, Request))  # a bad row is counted only once


def suspects_of(result: TrialResult, source: Source) -> tuple[int, ...]:
    """The indexes of the requests around a trial's failure, the likeliest first. `source` is that trial's."""
    record = result.judgement.record
    blamed = [record.index] if record else []
    others = _overlapping(result) if result.ended else _last_sent(result, source)
    return tuple(dict.fromkeys([*blamed, *others]))


def _overlapping(result: TrialResult) -> list[int]:
    """With the one that ended just before: a hang-up is over before the crash that it causes."""
    by_end = sorted(result.ended, key=lambda seen: seen.end_s, reverse=True)
    failed = result.judgement.record
    start_s = failed.start_s if failed else by_end[0].start_s
    end_s = failed.end_s if failed else by_end[0].end_s
    during = [seen for seen in by_end if seen.end_s > start_s and seen.start_s <= end_s]
    before = [seen for seen in by_end if seen.end_s <= start_s]
    return [seen.request.index for seen in (*during, *before[:1])]


def _last_sent(result: TrialResult, source: Source) -> Sequence[int]:
    """For a trial from before a resume, of which only counts and the first failure are known."""
    start = result.start
    sent: Sequence[int]
    if isinstance(source, Picked):
        sent = source.indexes[: result.end.sent]
    else:
        first = start.first_index
        if isinstance(source, Rewound):
            first += source.position - first % BLOCK
        sent = range(first, first + result.end.sent)
    return sent[::-1][: _ROUNDS_GUESSED * (start.concurrency or 1)]


def _find(source: Source, indexes: set[int]) -> dict[int, Request]:
    """In one pass, since a data file is read from its start each time."""
    found: dict[int, Request] = {}
    if not indexes:
        return found
    last = max(indexes)
    for item in source.requests(min(indexes), 0, 1):
        if isinstance(item, Request):
            if item.index in indexes:
                found[item.index] = item
            if item.index >= last:
                break
    return found


# The trials of a ramp: how each is sent, and what they have shown so far.


_TOLERANT_DISCOUNT = 4  # where errors are allowed, the first of them says less of how soon a trial fails
_MEASURES = ("slo", "backlog")
_WHOLE_TRIAL = (*_MEASURES, "cut")
_LAST_REQUESTS = 5  # enough that one bad request among them is not the most


@dataclass(frozen=True)
class Step:
    """What a search keeps of a trial."""

    phase: Phase
    level: float
    users: int  # in flight, or on the rate axis as many as an idle server would have
    failed: bool
    unsure: bool  # it missed an SLO so narrowly that it neither failed nor passed
    fresh: bool
    first_index: int
    sent: int  # requests of this trial up to its first failure, or all of them
    needed: int  # how many it takes to fail like this; 0 where the trial failed as a whole
    wear: int  # requests since the server started, at the same moment
    suspects: tuple[int, ...]  # none where no single request can be to blame
    ended_well: bool  # most of its last requests were good, whatever came before
    is_measured: bool  # it failed as a whole, by an SLO or its backlog
    is_cut: bool  # the server used only a part of its length
    close: bool  # the same trial again might well end otherwise
    full: bool  # it was long enough to be judged as a whole

    @property
    def passed(self) -> bool:
        return not (self.failed or self.unsure)

    @property
    def is_late(self) -> bool:
        """It failed after its opening burst."""
        return self.needed > self.users


class Trials:
    def __init__(self, executor: TrialExecutor, source: Source, ladder: Ladder) -> None:
        self.ladder = ladder
        self.steps: list[Step] = []
        self.last_failure: TrialResult | None = None
        self.thorough = False  # every trial is a full one
        self._executor = executor
        self._source = source

    @property
    def failures(self) -> list[Step]:
        return [step for step in self.steps if step.failed]

    @property
    def lowest_failure(self) -> Step:
        return min(self.failures, key=lambda step: step.level)

    def passing_below(self, level: float) -> float:
        """0 where none has passed."""
        fair = (step for step in self.steps if step.passed and not step.phase.resent)
        return max((step.level for step in fair if step.level < level), default=0)

    def is_settled(self, level: float) -> bool:
        """It has had all the requests that its measures need."""
        return not self.ladder.full_size(level) or any(step.full for step in self.steps if step.level == level)

    async def run(self, phase: Phase, level: float, at_least: int = 0, fresh: bool = False, full: bool = False) -> Step:
        """A level that once needed a full trial gets one again."""
        was_close = any(step.level == level and step.full and step.is_measured for step in self.steps)
        trial = self.ladder.trial(phase, level, at_least, fresh, full or was_close or self.thorough)
        return await self._run(trial, self._source)

    async def repeat(self, step: Step, phase: Phase, at_least: int) -> Step:
        """The same level and the same sequence of requests, on a fresh server if there can be one."""
        trial = self.ladder.trial(phase, step.level, at_least, fresh=True)
        return await self._run(trial, Rewound(self._source, step.first_index % BLOCK))

    async def resend(self, indexes: tuple[int, ...], level: float, fresh: bool = False) -> Step:
        return await self._run(self.ladder.trial(RESEND, level, len(indexes), fresh), Picked(self._source, indexes))

    async def _run(self, trial: Trial, source: Source) -> Step:
        result = await self._send(trial, source)
        if result.judgement.reason == StopReason.TOO_CLOSE:
            full = self.ladder.trial(trial.phase, trial.level, trial.requests or 0, trial.fresh, full=True)
            result = await self._send(full, source)
        unsure = result.judgement.is_narrow_miss and trial.phase != HOLD
        if not unsure:
            result.decided()
        if result.failed:
            self.last_failure = result
        first_index = result.start.first_index
        if isinstance(source, Rewound):
            first_index += source.position - first_index % BLOCK
        step = Step(
            phase=trial.phase,
            level=trial.level,
            users=self.ladder.in_flight(trial.level),
            failed=result.failed,
            unsure=unsure,
            fresh=result.start.fresh,
            first_index=first_index,
            sent=result.end.sent,
            needed=self._needed(result),
            wear=result.end.wear.requests,
            suspects=suspects_of(result, source) if self._has_suspects(result) else (),
            ended_well=_ended_well(result),
            is_measured=result.judgement.reason in _MEASURES or self._overflowed(result),
            is_cut=result.judgement.reason == "cut",
            close=result.close or self._overflowed(result),
            full=self._is_full(result),
        )
        self.steps.append(step)
        return step

    async def _send(self, trial: Trial, source: Source) -> TrialResult:
        """One hiccup of this machine, in timings that earlier levels could judge, must not end a long search."""
        result = await self._executor.run(trial, source)
        judgement = result.judgement
        blurred = isinstance(judgement.detail, SloBunched | KeptWaiting | SloBlurred) and not judgement.is_narrow_miss
        return await self._executor.run(trial, source) if blurred and self.steps else result

    def _is_full(self, result: TrialResult) -> bool:
        full_size = self.ladder.full_size(result.start.level)
        return bool(full_size and max(result.start.requests or 0, result.end.sent) >= full_size)

    def _overflowed(self, result: TrialResult) -> bool:
        """A queue that has a limit turns requests away in place of a backlog, and as late and as noisily."""
        record = result.judgement.record
        return self.ladder.axis is RATE and result.failed and record is not None and record.outcome == "throttled"

    def _needed(self, result: TrialResult) -> int:
        # Where the whole trial decided it, its length says nothing about luck.
        if result.judgement.reason in _WHOLE_TRIAL or self._overflowed(result):
            return 0
        return result.end.sent // (_TOLERANT_DISCOUNT if self.ladder.tolerates_errors else 1)

    def _has_suspects(self, result: TrialResult) -> bool:
        """Many requests miss an SLO or an error rate together. On a length axis, one that fails alone is the aim."""
        if not result.failed or result.judgement.reason == "slo" or self.ladder.axis is not CONCURRENCY:
            return False
        return not self.ladder.tolerates_errors or bool(result.probe and result.probe.failed)


def _ended_well(result: TrialResult) -> bool:
    """False where that is not known: after a resume, or for a throughput, which no single request has."""
    detail = result.judgement.detail
    slo = detail.slo if isinstance(detail, SloMissed) else None
    if slo and not slo.statistic:
        return False
    last = [seen.record for seen in result.ended[-_LAST_REQUESTS:] if seen.record]
    good = [record for record in last if record.outcome in BLAMELESS and (not slo or slo.met_by(record))]
    return len(good) > len(last) / 2
