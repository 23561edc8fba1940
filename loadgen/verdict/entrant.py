"""One run, as a comparison sees it."""

from collections import defaultdict
from typing import NamedTuple

from loadgen.model.axis import AXES, Axis
from loadgen.model.summary import Capacity, Summary
from loadgen.store.fold import Fold
from loadgen.store.stats import Stats
from loadgen.store.tally import Tally
from loadgen.store.timeline import Bucket
from loadgen.verdict.lag import Delay
from loadgen.verdict.levels import Merged, by_level

SPELLS = 8  # enough to show a spread, and few enough that each outlasts a queue's memory


class Sample(NamedTuple):
    """What a run measured at one level."""

    merged: Merged
    is_closed: bool  # its users wait for their answers
    spells: list[Stats]  # the same requests, cut up by time. Empty if the level was too short for that.

    @property
    def stats(self) -> Stats:
        return self.merged.stats

    @property
    def delay(self) -> Delay:
        return self.merged.delay

    @property
    def passed(self) -> bool:
        return self.merged.verdict == "passed"

    @property
    def is_steady(self) -> bool:
        """Its timings are the level's own. Missing an SLO does not spoil them, but errors or a growing queue do."""
        return self.passed or (self.is_closed and self.stats.ok > 0 and not self.stats.failures)

    @property
    def batch(self) -> float:
        """How many were in flight together. That is not the level at a rate, on a length axis or with think time."""
        stats = self.stats
        if stats.latency.is_empty() or not self.merged.seconds:
            return max(1, stats.peak_in_flight)
        mean = stats.latency.mean() / 1000 * stats.ok / self.merged.seconds  # Little's law
        return max(1, min(stats.peak_in_flight, mean))

    @property
    def rounds(self) -> float:
        """Requests in one batch share their luck, so these are the independent samples."""
        return max(1, self.stats.ok / self.batch)


class Entrant(NamedTuple):
    summary: Summary
    is_ramp: bool
    axis: Axis
    slos: list[str]
    samples: dict[float, Sample]  # by level, rising
    window: int | None  # the longest prompt that the server itself said it takes
    answers: int  # the ok ones of the workload
    suspects: dict[str, int]  # of those, for each check that was on

    @property
    def passing(self) -> float | None:
        summary = self.summary
        return (summary.highest_passing_level if self.is_ramp else summary.highest_passing_concurrency) or None

    @property
    def failing(self) -> float | None:
        summary = self.summary
        return (summary.first_failing_level if self.is_ramp else summary.first_failing_concurrency) or None

    @property
    def capacity(self) -> Capacity | None:
        return self.summary.capacity or None


class Shared(NamedTuple):
    """A level that two runs tried."""

    level: float
    old: Sample
    new: Sample

    @property
    def both_passed(self) -> bool:
        return self.old.passed and self.new.passed


def entrant_of(fold: Fold, summary: Summary, is_ramp: bool) -> Entrant:
    buckets: dict[float, list[Bucket]] = defaultdict(list)
    for tally in fold.tallies:
        if not tally.phase.resent:
            buckets[tally.start.level] += _buckets_within(fold, tally)
    closed = {tally.start.level for tally in fold.tallies if tally.start.concurrency}
    samples = {
        level: Sample(merged, level in closed, _spells(buckets[level])) for level, merged in by_level(fold).items()
    }
    slos = sorted({slo.text for slo in fold.rules.slos})
    suspects = {state.check: fold.suspects[state.check] for state in summary.checks if state.on}
    return Entrant(summary, is_ramp, AXES[fold.asked.axis], slos, samples, _window(fold), fold.answers, suspects)


def _window(fold: Fold) -> int | None:
    calibration = fold.run.calibration
    if not (calibration and calibration.window_known) or "context_window" in fold.run.given:
        return None
    return min(calibration.window, calibration.max_prompt or calibration.window)


def shared_levels(old: Entrant, new: Entrant) -> list[Shared]:
    return [Shared(level, sample, new.samples[level]) for level, sample in old.samples.items() if level in new.samples]


def _buckets_within(fold: Fold, tally: Tally) -> list[Bucket]:
    """Those at its edges may hold another trial's requests too."""
    timeline = fold.timeline
    return [
        bucket
        for place, bucket in enumerate(timeline.buckets)
        if bucket.ok and tally.first_s <= timeline.start_of(place) and timeline.start_of(place + 1) <= tally.last_s
    ]


def _spells(buckets: list[Bucket]) -> list[Stats]:
    if len(buckets) < SPELLS:
        return []
    spells = [Stats() for _ in range(SPELLS)]
    for place, bucket in enumerate(buckets):
        spells[place * SPELLS // len(buckets)].merge(bucket)
    return spells
