"""One run, as a comparison sees it."""

import math
from collections import defaultdict
from itertools import pairwise
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

from fastdigest import TDigest

from loadgen.model.summary import Capacity, Summary
from loadgen.model.trial import AXES, Axis
from loadgen.store.state import RunState
from loadgen.store.stats import Stats
from loadgen.store.timeline import Bucket
from loadgen.store.trial import TrialStats
from loadgen.verdict.lag import Delay
from loadgen.verdict.ramp import Merged, by_level

# One run, as a comparison sees it.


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


class RunFigures(NamedTuple):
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


def entrant_of(state: RunState, summary: Summary, is_ramp: bool) -> RunFigures:
    buckets: dict[float, list[Bucket]] = defaultdict(list)
    for trial_stats in state.all_trials:
        if not trial_stats.phase.resent:
            buckets[trial_stats.start.level] += _buckets_within(state, trial_stats)
    closed = {trial_stats.start.level for trial_stats in state.all_trials if trial_stats.start.concurrency}
    samples = {
        level: Sample(merged, level in closed, _spells(buckets[level])) for level, merged in by_level(state).items()
    }
    slos = sorted({slo.text for slo in state.rules.slos})
    suspects = {check.check: state.suspects[check.check] for check in summary.checks if check.on}
    return RunFigures(summary, is_ramp, AXES[state.asked.axis], slos, samples, _window(state), state.answers, suspects)


def _window(state: RunState) -> int | None:
    calibration = state.run.calibration
    if not (calibration and calibration.window_known) or "context_window" in state.run.given:
        return None
    return min(calibration.window, calibration.max_prompt or calibration.window)


def shared_levels(old: RunFigures, new: RunFigures) -> list[Shared]:
    return [Shared(level, sample, new.samples[level]) for level, sample in old.samples.items() if level in new.samples]


def _buckets_within(state: RunState, trial_stats: TrialStats) -> list[Bucket]:
    """Those at its edges may hold another trial's requests too."""
    timeline = state.timeline
    return [
        bucket
        for place, bucket in enumerate(timeline.buckets)
        if bucket.ok
        and trial_stats.first_s <= timeline.start_of(place)
        and timeline.start_of(place + 1) <= trial_stats.last_s
    ]


def _spells(buckets: list[Bucket]) -> list[Stats]:
    if len(buckets) < SPELLS:
        return []
    spells = [Stats() for _ in range(SPELLS)]
    for place, bucket in enumerate(buckets):
        spells[place * SPELLS // len(buckets)].merge(bucket)
    return spells


# Whether a difference between two samples is more than luck.


STANDARD_ERRORS = 3.0  # the least, however few figures are looked at
FALSE_ALARMS = 0.01  # of comparisons, for each kind of test. It is shared out among all the figures looked at.
FEWEST_SAMPLES = 6  # for a median. A higher quantile needs as many beyond it.
_UNLUCKY_BATCHES = 3  # so few slow batches may be one hiccup, however many requests they hold


def standard_errors_for(chances: int) -> float:
    """Each level, measure and run is another chance for a false alarm (Bonferroni)."""
    return max(STANDARD_ERRORS, NormalDist().inv_cdf(1 - FALSE_ALARMS / max(1, chances)))


def is_higher(old: Sample, new: Sample, measure: str, quantile: float, errors: float) -> bool:
    return _intervals_apart(old, new, measure, quantile, errors) and _spells_apart(old, new, measure, quantile, errors)


def _intervals_apart(old: Sample, new: Sample, measure: str, quantile: float, errors: float) -> bool:
    """The two quantiles' confidence intervals, which assume no shape of distribution."""
    before = old.stats.digests[measure]
    after = new.stats.digests[measure]
    if min(before.n_values, after.n_values) < FEWEST_SAMPLES / (2 * (1 - quantile)):
        return False
    highest_old = quantile + _margin(before, old.batch, quantile, errors)
    lowest_new = min(quantile - _margin(after, new.batch, quantile, errors), 1 - _UNLUCKY_BATCHES / new.rounds)
    return after.quantile(max(0.0, lowest_new)) > before.quantile(min(1.0, highest_old))


def _margin(digest: TDigest, batch: float, quantile: float, errors: float) -> float:
    return errors / math.sqrt(2) * math.sqrt(quantile * (1 - quantile) * batch / digest.n_values)


def _spells_apart(old: Sample, new: Sample, measure: str, quantile: float, errors: float) -> bool:
    """A queue or a noisy neighbour makes luck last for many batches. That shows as a spread over time."""
    before = _logarithms(old, measure, quantile)
    after = _logarithms(new, measure, quantile)
    if not (before and after):
        return True
    return fmean(after) - fmean(before) > errors * math.sqrt(_variance_of_mean(before) + _variance_of_mean(after))


def _logarithms(sample: Sample, measure: str, quantile: float) -> list[float]:
    """Empty unless every spell has the figure."""
    digests = [spell.digests[measure] for spell in sample.spells]
    if any(digest.is_empty() or digest.quantile(quantile) <= 0 for digest in digests):
        return []
    return [math.log(digest.quantile(quantile)) for digest in digests]


def _variance_of_mean(values: list[float]) -> float:
    """Measured between neighbours, so that a server that slows down in mid-run does not hide in its own spread."""
    return fmean((later - earlier) ** 2 for earlier, later in pairwise(values)) / 2 / len(values)


def chance_of_mean(values: list[float]) -> float:
    """How often two or more values that scatter round zero would have a mean this high (Student's t)."""
    error = stdev(values) / math.sqrt(len(values))
    freedom = len(values) - 1
    angle = math.atan2(fmean(values), error * math.sqrt(freedom))
    # The distribution is a finite series in that angle's cosine.
    odd = freedom % 2
    term = math.cos(angle) if odd else 1.0
    series = 0.0
    for power in range(odd, freedom - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    central = math.sin(angle) * series
    if odd:
        central = (angle + central) * 2 / math.pi
    return (1 - central) / 2
