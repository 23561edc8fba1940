"""Where a ramp's trials are judged differently from a load that stands by itself."""

import math
from collections import defaultdict
from copy import copy
from typing import NamedTuple

from loadgen.errors import StopReason
from loadgen.model.judgement import BacklogGrew, Judgement, LengthCut, Slo, TooClose, Unforced
from loadgen.model.summary import DECIDED, TrialSummary, Verdict
from loadgen.model.trial import AXES, CONCURRENCY, OUTPUT_TOKENS, RAMP_PHASES, Axis
from loadgen.protocols.lengths import falls_short
from loadgen.store.rules import Rules
from loadgen.store.state import RunState
from loadgen.store.stats import Stats, figure
from loadgen.store.trial import Counted, TrialStats
from loadgen.verdict.lag import Delay, delay_of
from loadgen.verdict.slos import interval_is_close, is_clearly_missed, slo_value
from loadgen.verdict.trial import judge

# Whether the server kept up with a rate. It did not if the requests in flight kept piling up.


_LEAST_SHARE = 0.02  # of the arrivals must pile up. Less would take a very long trial to tell from none.
_DEVIATIONS = 1.5  # of the number in flight, which varies by its square root
_PILING_SHARE = 0.1  # of the arrivals. So many are an overload, however unevenly they came.
# The second half of the rise over the first. Overload is a straight line, and a batch that only fills up levels off.
_STEADY = 0.4
_PLAINLY_STEADY = 0.8
_CLEAR_DEVIATIONS = 3  # of a queue that wanders, as one does right at the limit
_HOPELESS_SHARE = 0.5  # of the arrivals pile up, which no filling batch explains
_CLOSE_FACTOR = 1.5
_LATENCIES_TO_FILL = 4  # in a shorter trial, the server is still filling up in its second quarter


class Growth(NamedTuple):
    """Requests in flight in the last three quarters of a trial. In the first, the server fills up."""

    before: float
    middle: float
    after: float
    arrivals: float  # from the first of these to the last
    seconds: float
    rate: float
    quickest_s: float  # of its requests

    @property
    def rise(self) -> float:
        return self.after - self.before

    @property
    def served_per_s(self) -> float:
        return (self.arrivals - self.rise) / self.seconds

    @property
    def allowed(self) -> float:
        return max(_LEAST_SHARE * self.arrivals, 1 + _DEVIATIONS * math.sqrt(self.before))

    def is_steady(self, share: float) -> bool:
        return self.after - self.middle >= share * (self.middle - self.before)

    @property
    def keeps_growing(self) -> bool:
        """Random arrivals may have been more than the rate, and a server that served the rate has kept up."""
        goes_on = self.is_steady(_STEADY) or self.rise > _PILING_SHARE * self.arrivals
        return self.rise > self.allowed and goes_on and self.served_per_s < self.rate

    @property
    def has_filled(self) -> bool:
        return 2 * self.seconds >= _LATENCIES_TO_FILL * self.quickest_s

    @property
    def is_hopeless(self) -> bool:
        return self.is_clear and self.rise >= _HOPELESS_SHARE * self.arrivals

    @property
    def is_clear(self) -> bool:
        beyond_luck = self.rise > _CLEAR_DEVIATIONS * math.sqrt(self.arrivals)
        return self.keeps_growing and self.has_filled and beyond_luck and self.is_steady(_PLAINLY_STEADY)

    @property
    def is_close(self) -> bool:
        return self.allowed / _CLOSE_FACTOR < self.rise < self.allowed * _CLOSE_FACTOR


def growth_of(trial_stats: TrialStats) -> Growth | None:
    quarters = trial_stats.backlog.quarters() if trial_stats.backlog else []
    if not (quarters and trial_stats.start.rate):
        return None
    _, second, third, fourth = quarters
    arrivals = second.requests / 2 + third.requests + fourth.requests / 2
    seconds = fourth.at_s - second.at_s
    quickest_s = (figure(trial_stats.stats.latency, "p0") or 0) / 1000
    return Growth(
        second.in_flight, third.in_flight, fourth.in_flight, arrivals, seconds, trial_stats.start.rate, quickest_s
    )


def judge_backlog(trial_stats: TrialStats) -> Judgement | None:
    growth = growth_of(trial_stats)
    if not (growth and growth.keeps_growing):
        return None
    grew = BacklogGrew(growth.before, growth.after, growth.served_per_s)
    if trial_stats.cpu_bound:
        return Judgement("inconclusive", StopReason.CLIENT_SATURATED, grew)
    if not growth.has_filled:
        return Judgement("inconclusive", StopReason.LEVEL_NOT_REACHED, grew)
    return Judgement("failed", "backlog", grew)


# Whether a length really worked. A server may take a request, and use only a part of it.


# A count may be this far off: a prompt's is a guess without a tokenizer, and some servers leave out a cached template.
_MISCOUNT_SHARE = 0.03
_MISCOUNT_TOKENS = 2
_EXACT_TRIALS = 2  # one may be exact by luck


def judge_length(
    trial_stats: TrialStats, earlier: list[TrialStats], axis: Axis, template_tokens: int
) -> Judgement | None:
    """A few missing tokens are a cut where shorter requests lost none, or a longer one was cut to the same count."""
    slack = _MISCOUNT_TOKENS if axis is OUTPUT_TOKENS else _MISCOUNT_TOKENS + template_tokens
    others = [seen for other in earlier if (seen := _worst(other, axis))]
    worst = _worst(trial_stats, axis)
    caps = {
        seen.counted for seen in (*others, worst) if seen and (_is_plain(seen, slack) or _is_new(seen, others, slack))
    }
    if worst and worst.missing > 0 and worst.counted in caps:
        return Judgement("failed", "cut", LengthCut(axis, worst.asked, worst.counted))
    if axis is OUTPUT_TOKENS and trial_stats.shortfall and trial_stats.stats.ok:
        longest = trial_stats.shortfall.longest_answer
        asked = int(trial_stats.start.level)
        is_short = longest < asked - slack if trial_stats.stats.counted else falls_short(longest, asked, counted=False)
        if is_short:
            return Judgement("inconclusive", StopReason.LEVEL_NOT_REACHED, Unforced(longest, asked))
    return None


def _worst(trial_stats: TrialStats, axis: Axis) -> Counted | None:
    return trial_stats.shortfall.worst.get(axis.length) if trial_stats.shortfall else None


def _is_plain(seen: Counted, slack: int) -> bool:
    return seen.missing > _MISCOUNT_SHARE * seen.asked + slack


def _is_new(seen: Counted, others: list[Counted], slack: int) -> bool:
    shorter = [other for other in others if other.asked <= seen.counted]
    return seen.missing > slack and len(shorter) >= _EXACT_TRIALS and not any(other.missing for other in shorter)


# How sure a ramp can be of a trial that was judged as a whole: by an SLO, or by its backlog.


_BACKLOG_SHARE = 1 / 3  # of a full trial. Before that, a batch that is still filling up looks like overload.


def is_clear_miss(trial_stats: TrialStats, rules: Rules, full_size: int) -> bool:
    """More requests would not change it."""
    if any(is_clearly_missed(slo, trial_stats.stats.digests[slo.metric]) for slo in _timings(rules)):
        return True
    growth = growth_of(trial_stats)
    long_enough = trial_stats.stats.requests >= _BACKLOG_SHARE * full_size
    return bool(growth and (growth.is_hopeless or (growth.is_clear and long_enough)))


def needs_more(trial_stats: TrialStats, rules: Rules, judgement: Judgement) -> bool:
    """A short trial's miss may be luck. A pass may be too, but the level that is named is confirmed anyway."""
    full_size = trial_stats.start.full_size
    missed = judgement.reason == "slo" or isinstance(judgement.detail, BacklogGrew)
    if not (full_size and missed and trial_stats.stats.requests < full_size):
        return False
    only_percentiles = all(slo.quantile is not None for slo in _missed(trial_stats, rules))
    return only_percentiles and not is_clear_miss(trial_stats, rules, full_size)


def is_close(trial_stats: TrialStats, rules: Rules, judgement: Judgement) -> bool:
    """Luck could have turned its verdict."""
    growth = growth_of(trial_stats)
    if judgement.is_narrow_miss:
        return True
    if judgement.verdict == "passed":
        return bool(growth and growth.is_close) or any(_is_close(slo, trial_stats) for slo in _timings(rules))
    if judgement.reason == "backlog":
        return bool(growth and not growth.is_clear and growth.is_close)
    return judgement.reason == "slo" and all(_is_close(slo, trial_stats) for slo in _missed(trial_stats, rules))


def may_not_repeat(trial_stats: TrialStats, rules: Rules, judgement: Judgement) -> bool:
    """Wider than close: near its limit a queue wanders, by how much one trial cannot tell."""
    growth = growth_of(trial_stats)
    wanders = judgement.reason == "backlog" and not (growth and growth.is_hopeless)
    return wanders or is_close(trial_stats, rules, judgement)


def _timings(rules: Rules) -> list[Slo]:
    return [slo for slo in rules.slos if slo.statistic]


def _missed(trial_stats: TrialStats, rules: Rules) -> list[Slo]:
    return [slo for slo in rules.slos if not slo.holds(slo_value(slo, trial_stats))]


def _is_close(slo: Slo, trial_stats: TrialStats) -> bool:
    return bool(slo.statistic) and interval_is_close(slo, trial_stats.stats.digests[slo.metric])


# Where a ramp's trials are judged differently from a load that stands by itself.


# Suspects may be fewer than the level, and may all be hang-ups.
_NO_DOUBT_WHEN_RESENT = (StopReason.LEVEL_NOT_REACHED, StopReason.NO_OK_REQUEST)
# A backlog is what fills the cap, and neither it nor a cut needs an SLO to be measured.
_OPEN_TO_THE_AXIS = (StopReason.IN_FLIGHT_CAP, StopReason.SLO_UNMEASURED, StopReason.BUFFERED)


def judge_in_run(state: RunState, trial_stats: TrialStats) -> Judgement:
    """Little load gives little throughput, so a floor binds a level only once a lower one has met it."""
    if trial_stats.phase not in RAMP_PHASES:
        return judge(trial_stats, state.rules)
    if trial_stats.phase.resent:
        return _judge_resent(trial_stats, state.rules)
    below = [
        other
        for other in _levels(state)
        if other.start.trial < trial_stats.start.trial and _is_lower(other, trial_stats)
    ]
    binding = [slo for slo in state.rules.slos if slo.statistic or _is_met(slo, below)]
    rules = _with_slos(state.rules, binding)
    judgement = judge(trial_stats, rules)
    if judgement.verdict == "passed" or judgement.reason in _OPEN_TO_THE_AXIS:
        judgement = _more_telling(judgement, _judge_on_axis(state, trial_stats))
    if needs_more(trial_stats, rules, judgement):
        return Judgement("inconclusive", StopReason.TOO_CLOSE, TooClose(trial_stats.stats.requests))
    return judgement


def _judge_on_axis(state: RunState, trial_stats: TrialStats) -> Judgement | None:
    if not trial_stats.start.length:
        return judge_backlog(trial_stats)
    earlier = [other for other in state.all_trials if other.start.trial < trial_stats.start.trial]
    template_tokens = state.run.calibration.overhead if state.run.calibration else 0
    return judge_length(trial_stats, earlier, axis_of(state), template_tokens)


def _more_telling(usual: Judgement, on_axis: Judgement | None) -> Judgement:
    """A failure comes before a doubt, and either before a pass."""
    if on_axis and (on_axis.verdict == "failed" or usual.verdict == "passed"):
        return on_axis
    return usual


def axis_of(state: RunState) -> Axis:
    return AXES.get(state.asked.axis, CONCURRENCY)


def judge_trials(state: RunState) -> list[Judgement]:
    """One for each tally. A ramp that ended with no other failure still fails if no level met a floor."""
    judgements = {trial_stats.start.trial: judge_in_run(state, trial_stats) for trial_stats in state.all_trials}
    floors = unmet_floors(state)
    if floors and _ran_its_course(state) and all(each.verdict != "failed" for each in judgements.values()):
        trial, judgement = _nearest_miss(state, floors[0])
        judgements[trial] = judgement
    return list(judgements.values())


def unmet_floors(state: RunState) -> list[Slo]:
    """Those that no level of a ramp has met."""
    levels = _levels(state)
    return [slo for slo in state.rules.slos if levels and not slo.statistic and not _is_met(slo, levels)]


def _nearest_miss(state: RunState, floor: Slo) -> tuple[int, Judgement]:
    """The best level takes the failure. A doubt at any level goes to the last, which speaks for the run."""
    levels = _levels(state)
    rules = _with_slos(state.rules, [floor])
    for trial_stats in levels:
        if (judgement := judge(trial_stats, rules)).verdict != "failed":
            return levels[-1].start.trial, judgement
    best = max(levels, key=lambda trial_stats: slo_value(floor, trial_stats) or 0)
    return best.start.trial, judge(best, rules)


def _judge_resent(trial_stats: TrialStats, rules: Rules) -> Judgement:
    """Suspects are picked for having failed, so neither their speed nor their error rate says anything."""
    judgement = judge(trial_stats, _with_slos(rules, []))
    if not trial_stats.probe or trial_stats.probe.state != "recovered":
        return judgement
    tolerated = judgement.verdict == "failed" and (rules.max_error_rate > 0 or not trial_stats.stats.failures)
    if tolerated or judgement.reason in _NO_DOUBT_WHEN_RESENT:
        return Judgement("passed")
    return judgement


def _levels(state: RunState) -> list[TrialStats]:
    """A trial that was cut short has no true throughput."""
    whole = (
        trial_stats
        for trial_stats in state.all_trials
        if trial_stats.end and trial_stats.end.stopped in (None, StopReason.FAILURE)
    )
    return [trial_stats for trial_stats in whole if trial_stats.phase in RAMP_PHASES and not trial_stats.phase.resent]


def _is_lower(one: TrialStats, other: TrialStats) -> bool:
    return one.start.level < other.start.level


def _is_met(floor: Slo, all_stats: list[TrialStats]) -> bool:
    return any(floor.holds(slo_value(floor, trial_stats)) for trial_stats in all_stats)


def _ran_its_course(state: RunState) -> bool:
    end = state.end
    return end is not None and not end.message and end.stop_reason != StopReason.INTERRUPTED


def _with_slos(rules: Rules, slos: list[Slo]) -> Rules:
    narrowed = copy(rules)
    narrowed.slos = slos
    return narrowed


# A run's trials merged by their load, and the level beyond which more load buys nothing.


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


def by_level(state: RunState) -> dict[float, Merged]:
    """In rising order. An open loop's level is its rate."""
    grouped: dict[float, list[TrialStats]] = defaultdict(list)
    for trial_stats in state.trials.values():
        if not trial_stats.phase.resent:
            grouped[trial_stats.start.level].append(trial_stats)
    return {level: _merge(grouped[level], state) for level in sorted(grouped)}


def _merge(all_stats: list[TrialStats], state: RunState) -> Merged:
    stats = Stats()
    for trial_stats in all_stats:
        stats.merge(trial_stats.stats)
    verdicts = [judge_in_run(state, trial_stats).verdict for trial_stats in all_stats]
    verdict = next((decided for decided in reversed(DECIDED) if decided in verdicts), verdicts[-1])
    return Merged(stats, sum(trial_stats.seconds for trial_stats in all_stats), verdict, delay_of(*all_stats))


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
