"""The trials of a ramp: how each is sent, and what they have shown so far."""

from dataclasses import dataclass

from loadgen.errors import StopReason
from loadgen.model.axis import CONCURRENCY, RATE
from loadgen.model.judgement import KeptWaiting, SloBlurred, SloBunched, SloMissed
from loadgen.model.record import BLAMELESS
from loadgen.model.request import BLOCK, Source
from loadgen.model.result import TrialResult
from loadgen.model.trial import HOLD, RESEND, Phase, Trial
from loadgen.search.bench import Bench
from loadgen.search.ladder import Ladder
from loadgen.search.suspects import Picked, Rewound, suspects_of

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
    def __init__(self, bench: Bench, source: Source, ladder: Ladder) -> None:
        self.ladder = ladder
        self.steps: list[Step] = []
        self.last_failure: TrialResult | None = None
        self.thorough = False  # every trial is a full one
        self._bench = bench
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
        result = await self._bench.run(trial, source)
        judgement = result.judgement
        blurred = isinstance(judgement.detail, SloBunched | KeptWaiting | SloBlurred) and not judgement.is_narrow_miss
        return await self._bench.run(trial, source) if blurred and self.steps else result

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
