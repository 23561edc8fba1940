"""The trials of a ramp: how each is sent, and what they have shown so far."""

from dataclasses import dataclass

from loadgen.model.judgement import SloMissed
from loadgen.model.record import BLAMELESS
from loadgen.model.request import BLOCK, Source
from loadgen.model.result import TrialResult
from loadgen.model.trial import HOLD, RESEND, Phase, Trial
from loadgen.search.bench import Bench
from loadgen.search.suspects import Picked, Rewound, suspects_of

_TOLERANT_DISCOUNT = 4  # where errors are allowed, the first of them says less of how soon a trial fails
_LAST_REQUESTS = 5  # enough that one bad request among them is not the most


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
        if phase == RESEND:
            trial.requests = at_least
        elif self.level_duration and phase != HOLD:
            trial.duration = self.level_duration
        elif self.rounds == 1 and phase != HOLD:  # one burst, never a closed loop
            trial.requests = level
        else:
            trial.requests = max(self.rounds * level, at_least)
        return trial


@dataclass(frozen=True)
class Step:
    """What a search keeps of a trial."""

    phase: Phase
    level: int
    failed: bool
    fresh: bool
    first_index: int
    sent: int  # requests of this trial up to its first failure, or all of them
    needed: int  # how many it takes to fail like this; 0 where the trial failed as a whole
    wear: int  # requests since the server started, at the same moment
    suspects: tuple[int, ...]  # none where no single request can be to blame
    ended_well: bool  # most of its last requests were good, whatever came before


class Trials:
    def __init__(self, bench: Bench, source: Source, ladder: Ladder) -> None:
        self.ladder = ladder
        self.steps: list[Step] = []
        self.last_failure: TrialResult | None = None
        self._bench = bench
        self._source = source

    @property
    def failures(self) -> list[Step]:
        return [step for step in self.steps if step.failed]

    @property
    def lowest_failure(self) -> Step:
        return min(self.failures, key=lambda step: step.level)

    async def run(self, phase: Phase, level: int, at_least: int = 0, fresh: bool = False) -> Step:
        return await self._run(self.ladder.trial(phase, level, at_least, fresh), self._source)

    async def repeat(self, step: Step, phase: Phase, at_least: int) -> Step:
        """The same level and the same sequence of requests, on a fresh server if there can be one."""
        trial = self.ladder.trial(phase, step.level, at_least, fresh=True)
        return await self._run(trial, Rewound(self._source, step.first_index % BLOCK))

    async def resend(self, indexes: tuple[int, ...], level: int, fresh: bool = False) -> Step:
        return await self._run(self.ladder.trial(RESEND, level, len(indexes), fresh), Picked(self._source, indexes))

    async def _run(self, trial: Trial, source: Source) -> Step:
        result = (await self._bench.run(trial, source)).decided()
        if result.failed:
            self.last_failure = result
        first_index = result.start.first_index
        if isinstance(source, Rewound):
            first_index += source.position - first_index % BLOCK
        step = Step(
            phase=trial.phase,
            level=trial.concurrency or 1,
            failed=result.failed,
            fresh=result.start.fresh,
            first_index=first_index,
            sent=result.end.sent,
            needed=self._needed(result),
            wear=result.end.wear.requests,
            suspects=suspects_of(result, source) if self._has_suspects(result) else (),
            ended_well=_ended_well(result),
        )
        self.steps.append(step)
        return step

    def _needed(self, result: TrialResult) -> int:
        if result.judgement.reason == "slo":  # the whole trial decided it, so its length says nothing about luck
            return 0
        return result.end.sent // (_TOLERANT_DISCOUNT if self.ladder.tolerates_errors else 1)

    def _has_suspects(self, result: TrialResult) -> bool:
        """An SLO or an error rate is missed by many requests together."""
        if not result.failed or result.judgement.reason == "slo":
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
