"""Sends the trials of a ramp, and keeps what they have shown so far."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from loadgen.commands.ramp.levels import Ladder
from loadgen.errors import StopReason
from loadgen.model.executor import TrialExecutor, TrialResult
from loadgen.model.judgement import KeptWaiting, SloBlurred, SloBunched, SloMissed
from loadgen.model.record import BLAMELESS
from loadgen.model.request import BLOCK, Request, Skipped, Source
from loadgen.model.trial import CONCURRENCY, HOLD, RATE, RESEND, Phase, Trial


class ResumedExecutor:
    """Gives a resumed search the results that it already had, so that it takes the same path again."""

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


_ROUNDS_GUESSED = 3  # with no record of what overlapped, the last rounds are taken to have


@dataclass(frozen=True)
class Picked:
    """A source of only these requests, in this order.

    A source is a function of the index, so a request that keeps its index has the same bytes.
    """

    source: Source
    indexes: tuple[int, ...]

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request]:
        mine = self.indexes[part::parts]
        found = _find(self.source, set(mine))
        return (found[index] for index in mine if index in found)


@dataclass(frozen=True)
class Rewound:
    """A source that starts again at a position that it has passed before."""

    source: Source
    position: int

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request | Skipped]:
        items = self.source.requests(first - first % BLOCK + self.position, part, parts)
        return (item for item in items if isinstance(item, Request))  # a bad row is counted only once


def suspects_of(result: TrialResult, source: Source) -> tuple[int, ...]:
    """Return the indexes of the requests around a trial's failure, the likeliest first."""
    record = result.judgement.record
    blamed = [record.index] if record else []
    others = _overlapping(result) if result.ended else _last_sent(result, source)
    return tuple(dict.fromkeys([*blamed, *others]))


def _overlapping(result: TrialResult) -> list[int]:
    """Include the request that ended just before, since a disconnect is over before the crash that it causes."""
    by_end = sorted(result.ended, key=lambda seen: seen.end_s, reverse=True)
    failed = result.judgement.record
    start_s = failed.start_s if failed else by_end[0].start_s
    end_s = failed.end_s if failed else by_end[0].end_s
    during = [seen for seen in by_end if seen.end_s > start_s and seen.start_s <= end_s]
    before = [seen for seen in by_end if seen.end_s <= start_s]
    return [seen.request.index for seen in (*during, *before[:1])]


def _last_sent(result: TrialResult, source: Source) -> Sequence[int]:
    """Guess the suspects of a trial from before a resume, of which only counts and the first failure are known."""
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
    """Look the indexes up in one pass, since a data file is read from its start each time."""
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
    work_done: int  # requests since the server started, at the same moment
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
        """True if it failed after its opening burst."""
        return self.needed > self.users


class Trials:
    """Runs a ramp's trials, and keeps a `Step` for each."""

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
        """Return the highest level below this one that has passed, or 0."""
        fair = (step for step in self.steps if step.passed and not step.phase.resent)
        return max((step.level for step in fair if step.level < level), default=0)

    def is_settled(self, level: float) -> bool:
        """Return True if the level has had enough requests to judge its SLOs and its backlog."""
        return not self.ladder.full_size(level) or any(step.full for step in self.steps if step.level == level)

    async def run(self, phase: Phase, level: float, at_least: int = 0, fresh: bool = False, full: bool = False) -> Step:
        """Run a trial at this level. A level that once needed a full trial gets one again."""
        was_close = any(step.level == level and step.full and step.is_measured for step in self.steps)
        trial = self.ladder.trial(phase, level, at_least, fresh, full or was_close or self.thorough)
        return await self._run(trial, self._source)

    async def repeat(self, step: Step, phase: Phase, at_least: int) -> Step:
        """Send the same requests at the same level again, to a fresh server if there can be one."""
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
            work_done=result.end.work_done.requests,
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
        """Send a trial again if this machine blurred its timings, so that one hiccup does not end the search."""
        result = await self._executor.run(trial, source)
        judgement = result.judgement
        blurred = isinstance(judgement.detail, SloBunched | KeptWaiting | SloBlurred) and not judgement.is_narrow_miss
        return await self._executor.run(trial, source) if blurred and self.steps else result

    def _is_full(self, result: TrialResult) -> bool:
        full_size = self.ladder.full_size(result.start.level)
        return bool(full_size and max(result.start.requests or 0, result.end.sent) >= full_size)

    def _overflowed(self, result: TrialResult) -> bool:
        """Return True if a rate overflowed a bounded queue, which refuses requests in place of building a backlog."""
        record = result.judgement.record
        return self.ladder.axis is RATE and result.failed and record is not None and record.outcome == "throttled"

    def _needed(self, result: TrialResult) -> int:
        # Where the whole trial decided it, its length says nothing about luck.
        if result.judgement.reason in _WHOLE_TRIAL or self._overflowed(result):
            return 0
        return result.end.sent // (_TOLERANT_DISCOUNT if self.ladder.tolerates_errors else 1)

    def _has_suspects(self, result: TrialResult) -> bool:
        """No single request is to blame for a missed SLO or error rate. On a length axis, the length is."""
        if not result.failed or result.judgement.reason == "slo" or self.ladder.axis is not CONCURRENCY:
            return False
        return not self.ladder.tolerates_errors or bool(result.probe and result.probe.failed)


def _ended_well(result: TrialResult) -> bool:
    """Return True if most of its last requests were good. That is unknown after a resume, and for a throughput."""
    detail = result.judgement.detail
    slo = detail.slo if isinstance(detail, SloMissed) else None
    if slo and not slo.statistic:
        return False
    last = [seen.record for seen in result.ended[-_LAST_REQUESTS:] if seen.record]
    good = [record for record in last if record.outcome in BLAMELESS and (not slo or slo.met_by(record))]
    return len(good) > len(last) / 2
