"""Whether a later run is worse than the baseline."""

import math
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple

from loadgen.commands.compare.runs import (
    FALSE_ALARMS,
    FEWEST_SAMPLES,
    STANDARD_ERRORS,
    RunFigures,
    Shared,
    chance_of_mean,
    is_higher,
    shared_levels,
    standard_errors_for,
)
from loadgen.model.comparison import (
    Gain,
    LessAvailable,
    LevelFell,
    MayBeSlower,
    MoreErrors,
    MoreSuspects,
    NewError,
    NothingToCompare,
    NotReached,
    NowFails,
    Regression,
    Slowdown,
    Slower,
    SlowerOverall,
    Unsettled,
    WindowFell,
)
from loadgen.model.summary import DECIDED, ErrorGroup, SloResult, Summary, Totals, TrialSummary, Verdict
from loadgen.model.trial import CONCURRENCY
from loadgen.store.stats import Stats, figure
from loadgen.verdict.lag import STREAM_MEASURES, highest_rate, is_bunched, lowest_timing

# Whether one ramp got further than another, by more than either can be sure of.


_ROUNDING = 1e-9
_BY_LUCK = ("chance", "history")  # such a failure's level says nothing
_GRADUAL = ("slo", "backlog")  # a figure crept over a line, so a hair's difference moves the level


def fails_gradually(run: RunFigures) -> bool:
    failure = run.summary.failure
    return failure is not None and failure.reason in _GRADUAL


def _fails_by_luck(run: RunFigures) -> bool:
    failure = run.summary.failure
    return failure is not None and failure.depends_on in _BY_LUCK


def falls_short(old: RunFigures, new: RunFigures, tolerance: float) -> bool:
    """The later run fails at a level that is clearly within the earlier one's reach."""
    if not new.failing or (_fails_by_luck(old) and _fails_by_luck(new)):
        return False
    if fails_gradually(new) and old.passing:
        lower = (new.passing or 0) < old.passing * (1 - tolerance) + _ROUNDING
        return lower and _brackets_apart(old, new, tolerance)
    # The earlier boundary lies anywhere above its last pass, so that is what the later run must undercut.
    lowest_possible = (old.passing or 0) + (1 if old.axis.whole else 0)
    return new.failing < lowest_possible and new.failing < lowest_possible * (1 - tolerance) + _ROUNDING


def _brackets_apart(old: RunFigures, new: RunFigures, tolerance: float) -> bool:
    sure_to_pass = min([old.passing or 0, *_band(old)])
    sure_to_fail = max([new.failing or 0, *_band(new)])
    if sure_to_fail != sure_to_pass:
        return sure_to_fail < sure_to_pass
    # They touch, so the figures at that level decide.
    return not (_band(old) or _band(new) or misses_narrowly(old, new, sure_to_fail, tolerance))


def _band(run: RunFigures) -> tuple[float, ...]:
    return (run.capacity and run.capacity.band) or ()


def goes_further(old: RunFigures, new: RunFigures, tolerance: float) -> bool:
    """The later run passes above the earlier one's limit. With no SLO to hold it to, it must deliver as much too."""
    if not (old.failing and new.capacity) or _fails_by_luck(old) or new.capacity.level <= (old.passing or 0):
        return False
    if new.slos or new.axis.length or not old.capacity:
        return True
    return (new.capacity.output_tokens_per_s or 0) >= (old.capacity.output_tokens_per_s or 0) * (1 - tolerance)


def misses_narrowly(old: RunFigures, new: RunFigures, level: float | None, tolerance: float) -> bool:
    """At that level the later run misses SLOs that the earlier one met, with figures that are much the same."""
    met = _largest_trial(old, level, "passed")
    missed = _largest_trial(new, level, "failed")
    if not (met and missed and missed.reason == "slo" and old.slos == new.slos):
        return False
    before = {result.slo: result for result in met.slos}
    misses = [result for result in missed.slos if not result.met]
    return bool(misses) and all(_is_alike(before.get(result.slo), result, tolerance) for result in misses)


def _largest_trial(run: RunFigures, level: float | None, verdict: str) -> TrialSummary | None:
    trials = [trial for trial in run.summary.trials if trial.level == level and trial.verdict == verdict]
    return max(trials, key=lambda trial: trial.requests, default=None)


def _is_alike(old: SloResult | None, new: SloResult, tolerance: float) -> bool:
    if old is None or old.value is None or new.value is None:
        return False
    if not new.statistic:  # a floor on throughput
        return new.value >= old.value * (1 - tolerance)
    overlap = old.high is not None and new.low is not None and new.low <= old.high
    return overlap or new.value <= old.value * (1 + tolerance)


# Whether a later run fails sooner, more often or in new ways.


_NEW_ERRORS_NAMED = 3
# An outage lasts as long as a restart happens to take. So the time down must double, and grow by this share of the run.
_MORE_DOWNTIME = 0.01


def new_errors(old: Summary, new: Summary) -> list[ErrorGroup]:
    known = {(group.outcome, group.signature) for group in old.errors}
    return [group for group in new.errors if (group.outcome, group.signature) not in known]


def error_regressions(old: RunFigures, new: RunFigures) -> list[Regression]:
    """A server that now goes further meets new errors at its new limit. That is no regression."""
    both_failed = old.summary.verdict == new.summary.verdict == "failed"
    if not both_failed or _fails_later(old, new) or _same_crash(old.summary, new.summary):
        return []
    was, now = old.summary.failure, new.summary.failure
    # A failure in preflight is in no group of errors.
    if was and now and not new.summary.trials and not now.signature.matches(was.signature):
        return [NewError(now.message)]
    counted = [group for group in new_errors(old.summary, new.summary) if group.counted]
    return [NewError(group.example) for group in counted[:_NEW_ERRORS_NAMED]]


def breaking_regressions(old: RunFigures, new: RunFigures, tolerance: float) -> list[Regression]:
    before = old.summary
    after = new.summary
    if after.verdict != "failed" and ends_lower(old, new, tolerance) and old.axis.length:
        return [WindowFell(old.window, new.window)] if old.window and new.window and new.window < old.window else []
    if before.verdict == after.verdict == "passed" and not new.is_ramp and old.samples.keys() == new.samples.keys():
        return _more_errors(before.totals, after.totals, new.passing, tolerance)  # within --max-error-rate
    if after.verdict != "failed" or is_untried(old, new):
        return []
    if old.is_ramp and new.is_ramp and old.passing and new.failing and fails_gradually(new):
        return _lower_level(old, new, tolerance)
    if before.verdict == "passed":
        return [] if _only_just_fails(old, new, tolerance) else [NowFails(whole_run_passed=True)]
    if before.verdict != "failed":
        return _level_had_passed(old, new)
    if new.is_ramp:
        return _lower_level(old, new, tolerance)
    if old.failing != new.failing:
        return []
    return _more_errors(before.totals, after.totals, new.failing, tolerance) + _less_available(before, after)


def ends_lower(old: RunFigures, new: RunFigures, tolerance: float) -> bool:
    """True if the later ramp never failed, and never came near the highest level that the earlier one passed."""
    if not (old.is_ramp and new.is_ramp and old.passing and new.passing) or new.failing:
        return False
    return new.passing < old.passing * (1 - tolerance)


def suspect_regressions(old: RunFigures, new: RunFigures, tolerance: float) -> list[Regression]:
    """Return the checks that suspect clearly more answers. A run alone excuses what its idle server also does."""
    found: list[Regression] = []
    for check in sorted(old.suspects.keys() & new.suspects.keys()) if old.answers and new.answers else ():
        was = old.suspects[check] / old.answers
        now = new.suspects[check] / new.answers
        both = (old.suspects[check] + new.suspects[check]) / (old.answers + new.answers)
        error = math.sqrt(both * (1 - both) * (1 / old.answers + 1 / new.answers))
        if now > was * (1 + tolerance) and now - was > STANDARD_ERRORS * error:
            found.append(MoreSuspects(check, was, now))
    return found


def is_untried(old: RunFigures, new: RunFigures) -> bool:
    """The later run failed at a level beyond any that the earlier one tried."""
    trials = old.summary.trials
    tried = [(trial.concurrency if new.axis == CONCURRENCY else trial.level) or 0 for trial in trials]
    return any(tried) and (new.passing or 0) >= max(tried)


def _only_just_fails(old: RunFigures, new: RunFigures, tolerance: float) -> bool:
    """An unchanged server that stands at an SLO's limit falls on either side of it by luck."""
    trials = new.summary.trials
    if len(trials) != 1 or new.summary.outages or not fails_gradually(new):
        return False
    return misses_narrowly(old, new, trials[0].level, tolerance)


def _fails_later(old: RunFigures, new: RunFigures) -> bool:
    return (new.failing or 0) > (old.failing or math.inf) or is_untried(old, new)


def _same_crash(old: Summary, new: Summary) -> bool:
    """One crash shows as a reset, a close or a refusal, by luck."""
    return all(summary.failure and summary.failure.family == "crash" for summary in (old, new))


def _level_had_passed(old: RunFigures, new: RunFigures) -> list[Regression]:
    if new.failing and new.failing <= (old.passing or 0):
        return [NowFails(whole_run_passed=False)]
    return []


def _lower_level(old: RunFigures, new: RunFigures, tolerance: float) -> list[Regression]:
    if old.passing and not (new.passing or new.failing):  # no level is good enough now
        return [NowFails(whole_run_passed=False)]
    if not (new.failing and falls_short(old, new, tolerance)):
        return []
    if old.failing:
        return [LevelFell(old.failing, new.failing)]
    return [NowFails(whole_run_passed=old.summary.verdict == "passed")]


def _more_errors(old: Totals, new: Totals, level: float | None, tolerance: float) -> list[Regression]:
    if not old.requests or not new.requests:
        return []
    was = old.failures / old.requests
    now = new.failures / new.requests
    # Requests in flight together fail together, so they count as one observation.
    error = math.sqrt((was / old.requests + now / new.requests) * (level or 1))
    if now > was * (1 + tolerance) and now - was > STANDARD_ERRORS * error:
        return [MoreErrors(was, now)]
    return []


def _less_available(old: Summary, new: Summary) -> list[Regression]:
    was = old.availability
    now = new.availability
    if was and isinstance(now, float) and 1 - now > 2 * (1 - was) + _MORE_DOWNTIME:
        return [LessAvailable(was, now)]
    return []


# Whether one level got slower, beyond tolerance and noise.


# Smaller changes are scheduling noise. A median over more rounds than a short level has is steadier, up to a point.
_FLOORS_MS = {"ttft_ms": 10.0, "tpot_ms": 0.5, "latency_ms": 20.0}
_SHORT_ROUNDS = 3
_LOWEST_FLOOR = 0.25
_MEDIAN = 0.5
_QUANTILES = {"median": _MEDIAN, "p99": 0.99}
_TAIL_FLOOR = 7  # times as high: a tail is made of the machine's worst moments
FIGURES = len(_FLOORS_MS) * len(_QUANTILES) + 1  # that are looked at for each level, with its throughput
# A few rounds share one moment's luck, which their spread does not show. So the change must exceed this share
# divided by their number, up to a limit.
_LUCK_OF_ONE_ROUND = 4.0
_MOST_LUCK = 2.0
ENOUGH_ROUNDS = 30  # a level that failed was cut short, so it needs this many


def slowdowns(shared: Shared, tolerance: float, errors: float) -> list[Slower]:
    """`errors`: how many standard errors are beyond noise."""
    rounds = rounds_of(shared)
    if not (shared.both_passed or rounds >= ENOUGH_ROUNDS):
        return []
    luck = min(_MOST_LUCK, _LUCK_OF_ONE_ROUND / rounds)
    found = [_timing(shared, measure, max(tolerance, luck), errors) for measure in measures_of(shared)]
    found.append(_throughput(shared, max(tolerance, luck / (1 + luck)), errors))
    return [slower for slower in found if slower]


def rounds_of(shared: Shared) -> float:
    return min(shared.old.rounds, shared.new.rounds)


def measures_of(shared: Shared) -> list[str]:
    """Those that both sides have, and that are the server's own."""
    sides = shared.old.stats, shared.new.stats
    bunched = any(map(is_bunched, sides))
    measures = [measure for measure in _FLOORS_MS if not (bunched and measure in STREAM_MEASURES)]
    return [measure for measure in measures if not any(stats.digests[measure].is_empty() for stats in sides)]


def floor_ms(measure: str, rounds: float) -> float:
    """For a median or a mean."""
    share = math.sqrt(_SHORT_ROUNDS / rounds)
    return _FLOORS_MS[measure] * min(1.0, max(_LOWEST_FLOOR, share))


def _timing(shared: Shared, measure: str, tolerance: float, errors: float) -> Slower | None:
    level, old, new = shared
    for statistic, quantile in _QUANTILES.items():
        was = old.stats.digests[measure].quantile(quantile)
        now = new.stats.digests[measure].quantile(quantile)
        floor = floor_ms(measure, rounds_of(shared)) if quantile == _MEDIAN else _TAIL_FLOOR * _FLOORS_MS[measure]
        allowed = max(was * (1 + tolerance), was + floor)
        if now > allowed and is_higher(old, new, measure, quantile, errors):
            lowest = lowest_timing(new.stats, measure, f"p{100 * quantile:g}", new.delay)
            return Slower(level, measure, statistic, was, now, blurred=lowest <= allowed)
    return None


def _throughput(shared: Shared, tolerance: float, errors: float) -> Slower | None:
    """Fewer tokens with answers as quick as ever are the client's doing, so latency must have risen too."""
    level, old, new = shared
    was = old.merged.output_tokens_per_s
    now = new.merged.output_tokens_per_s
    if not (was and now and now < was * (1 - tolerance) and "latency_ms" in measures_of(shared)):
        return None
    rise_ms = new.stats.latency.mean() - old.stats.latency.mean()
    if rise_ms > _FLOORS_MS["latency_ms"] and is_higher(old, new, "latency_ms", _MEDIAN, errors):
        blurred = highest_rate(now, new.stats, new.merged.seconds, new.delay) >= was * (1 - tolerance)
        return Slower(level, "output_tokens_per_s", None, was, now, blurred)
    return None


# Whether a ramp got slower over all of its levels.
#
# One short level shows only a gross change. But each was sent at another moment, so together they show a small one,
# and their scatter is the noise.


_FEWEST_LEVELS = 4  # fewer have too little scatter to go by
# A mean grows with the mean lengths at most in proportion, so another seed's mix can be allowed for.
_STATISTICS = {"ttft_ms": "mean", "tpot_ms": "p50", "latency_ms": "mean"}
_THROUGHPUT = "output_tokens_per_s"
_TOO_LARGE_FOR_NOISE = 1.0  # twice as slow never passes for noise, however much data there is


class _Change(NamedTuple):
    """At one level, in milliseconds."""

    expected: float
    found: float
    lowest: float  # had the client never been held up


def overall_slowdowns(levels: list[Shared], tolerance: float, later_runs: int) -> list[SlowerOverall]:
    risk = FALSE_ALARMS / len(_STATISTICS) / later_runs
    steady = [shared for shared in levels if shared.old.is_steady and shared.new.is_steady]
    found = [_slowdown(steady, measure, tolerance, risk) for measure in _STATISTICS]
    return [slower for slower in found if slower]


def unsettled_slowdown(levels: list[Shared], tolerance: float) -> MayBeSlower | None:
    """Return the largest change that is too large to pass, for runs in which no test could prove one."""
    steady = [shared for shared in levels if shared.old.is_steady and shared.new.is_steady]
    rounds = sum(map(rounds_of, steady))
    has_little_data = len(steady) < _FEWEST_LEVELS and rounds < ENOUGH_ROUNDS
    found = []
    for measure in (*_STATISTICS, _THROUGHPUT):
        if measure == _THROUGHPUT:
            changes = [change for shared in steady if (change := _throughput_change(shared))]
        else:
            changes = [_change(shared, measure) for shared in steady if measure in measures_of(shared)]
        if changes := [change for change in changes if change.expected > 0]:
            growth = median(change.found / change.expected for change in changes) - 1
            rise_ms = median(change.found - change.expected for change in changes)
            allowed = tolerance if has_little_data and measure != _THROUGHPUT else max(tolerance, _TOO_LARGE_FOR_NOISE)
            if growth > allowed and rise_ms > floor_ms(measure if measure in _STATISTICS else "latency_ms", 1):
                found.append(MayBeSlower(measure, growth, has_little_data))
    return max(found, key=lambda slower: slower.growth, default=None)


def _throughput_change(shared: Shared) -> _Change | None:
    """Return the change in throughput as a time: how long each run takes to give the tokens of one earlier round."""
    was = shared.old.merged.output_tokens_per_s
    now = shared.new.merged.output_tokens_per_s
    if not (was and now):
        return None
    round_ms = 1000 * shared.old.merged.seconds / shared.old.rounds
    return _Change(round_ms, round_ms * was / now, round_ms)


def finishes_sooner(shared: Shared, tolerance: float) -> bool:
    """The later run gets through the same load sooner. Unlike tokens a second, this does not count the drain."""
    if not (shared.both_passed and "latency_ms" in measures_of(shared)):
        return False
    old = shared.old.stats
    new = shared.new.stats
    now = new.latency.mean() * _heavier("latency_ms", new, old)
    return old.latency.mean() > max(now * (1 + tolerance), now + floor_ms("latency_ms", rounds_of(shared)))


def _slowdown(levels: list[Shared], measure: str, tolerance: float, risk: float) -> SlowerOverall | None:
    levels = [shared for shared in levels if measure in measures_of(shared)]
    changes = [_change(shared, measure) for shared in levels]
    changes = [change for change in changes if change.expected > 0 and change.found > 0]
    if len(changes) < _FEWEST_LEVELS:
        return None
    logarithms = [math.log(change.found / change.expected) for change in changes]
    # The mean alone could be one level's doing.
    growth = math.exp(min(fmean(logarithms), median(logarithms))) - 1
    rise_ms = median(change.found - change.expected for change in changes)
    floor = floor_ms(measure, sum(map(rounds_of, levels)))
    if growth <= tolerance or rise_ms <= floor or chance_of_mean(logarithms) > risk:
        return None
    blurred = median(change.lowest / change.expected for change in changes) <= 1 + tolerance
    return SlowerOverall(measure, growth, len(changes), blurred)


def _change(shared: Shared, measure: str) -> _Change:
    old = shared.old.stats
    new = shared.new.stats
    statistic = _STATISTICS[measure]
    return _Change(
        expected=(figure(old.digests[measure], statistic) or 0.0) * _heavier(measure, old, new),
        found=figure(new.digests[measure], statistic) or 0.0,
        lowest=lowest_timing(new, measure, statistic, shared.new.delay),
    )


def _heavier(measure: str, old: Stats, new: Stats) -> float:
    """How much longer the requests alone could make it. Every level has the same mix, so this is not in the scatter."""
    if measure == "tpot_ms":
        return 1.0
    totals = [(old.asked_input_tokens, new.asked_input_tokens)]
    if measure == "latency_ms":
        totals.append((old.output_tokens, new.output_tokens))
    return max([1.0, *((now / new.ok) / (was / old.ok) for was, now in totals if was)])


# Whether a later run is worse than the baseline.


@dataclass(frozen=True)
class Weighed:
    verdict: Verdict
    levels: list[Shared]
    regressions: list[Regression]
    blurred: list[Slowdown]  # by no more than the client's own delay could explain
    gain: Gain | None
    trade_offs: list[Slowdown]  # the price of that gain
    other_slos: bool  # it fails sooner, but by SLOs that the baseline was not held to
    unsettled: Unsettled | None  # why these runs cannot show that the later one is no worse


def weigh(old: RunFigures, new: RunFigures, tolerance: float, later_runs: int) -> Weighed:
    """`later_runs`: how many are held against this baseline, since each is another chance for a false alarm."""
    levels = shared_levels(old, new)
    breaking = breaking_regressions(old, new, tolerance)
    other_slos = bool(breaking) and _fails_by_other_slos(old, new)
    if other_slos:
        breaking = []
    slower = _slowdowns(levels, tolerance, later_runs)
    clear = [each for each in slower if not each.blurred]
    gain = None if breaking else _gain(old, new, levels, tolerance)
    blurred = [] if gain else [each for each in slower if each.blurred]
    regressions = [*breaking, *([] if gain else clear), *error_regressions(old, new)]
    regressions += suspect_regressions(old, new, tolerance)
    unsettled = None if regressions or gain else _unsettled(old, new, levels, tolerance)
    return Weighed(
        verdict=_verdict(old.summary, new.summary, bool(regressions), bool(blurred or other_slos or unsettled)),
        levels=levels,
        regressions=regressions,
        blurred=blurred,
        gain=gain,
        trade_offs=clear if gain else [],
        other_slos=other_slos,
        unsettled=unsettled,
    )


def _unsettled(old: RunFigures, new: RunFigures, levels: list[Shared], tolerance: float) -> Unsettled | None:
    if ends_lower(old, new, tolerance):
        return NotReached(old.passing or 0, new.passing or 0)
    # Two ramps have their capacities to go by, and a run that failed has its failure.
    if not (old.is_ramp and new.is_ramp) and old.summary.verdict == new.summary.verdict == "passed":
        if sum(min(shared.old.stats.ok, shared.new.stats.ok) for shared in levels) < FEWEST_SAMPLES:
            return NothingToCompare(shares_level=bool(levels))
    return unsettled_slowdown(levels, tolerance)


def _fails_by_other_slos(old: RunFigures, new: RunFigures) -> bool:
    missed = {result.slo for trial in new.summary.trials for result in trial.slos if not result.met}
    return old.is_ramp and new.is_ramp and fails_gradually(new) and bool(missed) and missed.isdisjoint(old.slos)


def _slowdowns(levels: list[Shared], tolerance: float, later_runs: int) -> list[Slowdown]:
    errors = standard_errors_for(later_runs * len(levels) * FIGURES)
    each_level = [slower for shared in levels for slower in slowdowns(shared, tolerance, errors)]
    return [*overall_slowdowns(levels, tolerance, later_runs), *each_level]


def _gain(old: RunFigures, new: RunFigures, levels: list[Shared], tolerance: float) -> Gain | None:
    """More batching makes each request slower and serves more of them. Ramps show whether that paid."""
    if not (old.is_ramp and new.is_ramp):
        return None
    if old.slos == new.slos and goes_further(old, new, tolerance):
        return Gain.CAPACITY
    passed = [shared for shared in levels if shared.both_passed]
    if passed and finishes_sooner(passed[-1], tolerance):
        return Gain.THROUGHPUT
    return None


def _verdict(old: Summary, new: Summary, regressed: bool, in_doubt: bool) -> Verdict:
    if regressed:
        return "failed"
    if in_doubt or new.verdict not in DECIDED or (new.failure and old.verdict not in DECIDED):
        return "inconclusive"
    return "passed"
