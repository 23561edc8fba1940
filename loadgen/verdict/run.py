"""The verdict of a whole run."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from loadgen.errors import StopReason
from loadgen.model.events import End
from loadgen.model.judgement import Judgement, NoUsableAnswer
from loadgen.model.summary import Decay, Outage, Verdict
from loadgen.store.fold import Fold
from loadgen.store.tally import Tally
from loadgen.verdict.chance import is_share_above
from loadgen.verdict.ramp import judge_trials
from loadgen.verdict.windows import decay_of, judge_over_time, outages_of

# Of the answers. A healthy model that is given random words and a forced length may spoil half of them.
_MOST_UNUSABLE = 2 / 3


class Judged(NamedTuple):
    tally: Tally
    judgement: Judgement

    @property
    def level(self) -> int:
        """0 where a schedule set the pace."""
        return self.tally.start.concurrency or 0


@dataclass(frozen=True)
class RunVerdict:
    trials: list[Judged]
    outages: list[Outage]
    decay: Decay | None
    end: End
    failed_in_preflight: bool
    unusable: Judgement | None  # set if too few answers of the whole run were usable

    @property
    def worst(self) -> Judged | None:
        """The failed trial with the least load."""
        failed = (trial for trial in self.trials if trial.judgement.verdict == "failed")
        return min(failed, key=lambda trial: trial.tally.start.level, default=None)

    @property
    def failed(self) -> bool:
        return self.failed_in_preflight or self.worst is not None

    @property
    def verdict(self) -> Verdict:
        reason = self.end.stop_reason
        # A search for one failure that met only others has not answered its question.
        if self.failed and reason != StopReason.NOT_REPRODUCED:
            return "failed"
        if reason in (StopReason.INTERRUPTED, StopReason.KILLED):
            return "interrupted"
        if reason == StopReason.RUNNING or self.end.message or not self.trials or self.unusable:
            return "inconclusive"
        return "passed" if self.trials[-1].judgement.verdict == "passed" else "inconclusive"

    @property
    def doubt(self) -> Judgement | None:
        """The last trial's, unless the run was cut short for a reason of its own."""
        if self.end.message or not self.trials or self.end.stop_reason == StopReason.BOUNDARY_FOUND:
            return None
        unended = (StopReason.INTERRUPTED, StopReason.KILLED, StopReason.RUNNING)
        if self.end.stop_reason in unended and not self.failed:
            return None
        last = self.trials[-1].judgement
        if last.verdict == "inconclusive":
            return last
        return None if self.failed else self.unusable

    @property
    def stop_reason(self) -> str:
        doubt = self.doubt
        return doubt.reason if doubt and not self.failed else self.end.stop_reason

    def highest_passing(self, below: int | None) -> int | None:
        levels = [trial.level for trial in self.trials if trial.level and trial.judgement.verdict == "passed"]
        return max((level for level in levels if not below or level < below), default=None)


def judge_run(fold: Fold, running: bool = False) -> RunVerdict:
    outages = outages_of(fold)
    decay = decay_of(fold, outages)
    trials = []
    for tally, judgement in zip(fold.tallies, judge_trials(fold), strict=True):
        if tally.phase.windowed:
            judgement = judge_over_time(fold, judgement, outages, decay)
        trials.append(Judged(tally, judgement))
    end = fold.end or End(stop_reason=StopReason.RUNNING if running else StopReason.KILLED)
    return RunVerdict(trials, outages, decay, end, fold.preflight_failure is not None, _unusable(fold))


def _unusable(fold: Fold) -> Judgement | None:
    """One short trial may get only such answers by luck, so the run is judged as a whole."""
    counts = Counter({check: count for check, count in fold.suspects.items() if fold.rules.unusable([check])})
    if not is_mostly_unusable(counts.total(), fold.answers):
        return None
    detail = NoUsableAnswer(counts.total(), fold.answers, counts.most_common(1)[0][0])
    return Judgement("inconclusive", StopReason.NO_USABLE_ANSWER, detail)


def is_mostly_unusable(unusable: int, answers: int) -> bool:
    return unusable > 0 and (unusable == answers or is_share_above(unusable / answers, _MOST_UNUSABLE, answers))
