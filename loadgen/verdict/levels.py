"""A run's trials merged by their load, and the level beyond which more load buys nothing."""

from collections import defaultdict
from typing import NamedTuple

from loadgen.model.summary import DECIDED, TrialSummary, Verdict
from loadgen.store.fold import Fold
from loadgen.store.stats import Stats
from loadgen.store.tally import Tally
from loadgen.verdict.lag import Delay, delay_of
from loadgen.verdict.ramp import judge_in_run

_KNEE_SHARE = 0.85  # of the best throughput: closer than this is within the noise of short trials


class Merged(NamedTuple):
    """The trials of one level."""

    stats: Stats
    seconds: float
    verdict: Verdict
    delay: Delay

    @property
    def output_tokens_per_s(self) -> float | None:
        return self.stats.per_second(self.stats.output_tokens, self.seconds)


def by_level(fold: Fold) -> dict[float, Merged]:
    """In rising order. An open loop's level is its rate."""
    grouped: dict[float, list[Tally]] = defaultdict(list)
    for tally in fold.trials.values():
        if not tally.phase.resent:
            grouped[tally.start.level].append(tally)
    return {level: _merge(grouped[level], fold) for level in sorted(grouped)}


def _merge(tallies: list[Tally], fold: Fold) -> Merged:
    stats = Stats()
    for tally in tallies:
        stats.merge(tally.stats)
    verdicts = [judge_in_run(fold, tally).verdict for tally in tallies]
    verdict = next((decided for decided in reversed(DECIDED) if decided in verdicts), verdicts[-1])
    return Merged(stats, sum(tally.seconds for tally in tallies), verdict, delay_of(*tallies))


def knee(trials: list[TrialSummary]) -> int | None:
    """The lowest level with nearly the best throughput, if twice its load was tried and bought no more."""
    rates: dict[int, float] = {}
    for trial in trials:
        if trial.verdict == "passed" and trial.concurrency and trial.output_tokens_per_s:
            rates.setdefault(trial.concurrency, trial.output_tokens_per_s)
    if not rates:
        return None
    enough = _KNEE_SHARE * max(rates.values())
    lowest = min(level for level, rate in rates.items() if rate >= enough)
    return lowest if max(rates) >= 2 * lowest else None
