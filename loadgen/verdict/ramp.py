"""Where a ramp's trials are judged differently from a load that stands by itself."""

from copy import copy

from loadgen.errors import StopReason
from loadgen.model.axis import AXES, CONCURRENCY, Axis
from loadgen.model.judgement import Judgement, TooClose
from loadgen.model.slo import Slo
from loadgen.model.trial import RAMP_PHASES
from loadgen.store.fold import Fold
from loadgen.store.rules import Rules
from loadgen.store.tally import Tally
from loadgen.verdict.backlog import judge_backlog
from loadgen.verdict.judge import judge
from loadgen.verdict.lengths import judge_length
from loadgen.verdict.margins import needs_more
from loadgen.verdict.slos import slo_value

# Suspects may be fewer than the level, and may all be hang-ups.
_NO_DOUBT_WHEN_RESENT = (StopReason.LEVEL_NOT_REACHED, StopReason.NO_OK_REQUEST)
# A backlog is what fills the cap, and neither it nor a cut needs an SLO to be measured.
_OPEN_TO_THE_AXIS = (StopReason.IN_FLIGHT_CAP, StopReason.SLO_UNMEASURED, StopReason.BUFFERED)


def judge_in_run(fold: Fold, tally: Tally) -> Judgement:
    """Little load gives little throughput, so a floor binds a level only once a lower one has met it."""
    if tally.phase not in RAMP_PHASES:
        return judge(tally, fold.rules)
    if tally.phase.resent:
        return _judge_resent(tally, fold.rules)
    below = [other for other in _levels(fold) if other.start.trial < tally.start.trial and _is_lower(other, tally)]
    binding = [slo for slo in fold.rules.slos if slo.statistic or _is_met(slo, below)]
    rules = _with_slos(fold.rules, binding)
    judgement = judge(tally, rules)
    if judgement.verdict == "passed" or judgement.reason in _OPEN_TO_THE_AXIS:
        judgement = _more_telling(judgement, _judge_on_axis(fold, tally))
    if needs_more(tally, rules, judgement):
        return Judgement("inconclusive", StopReason.TOO_CLOSE, TooClose(tally.stats.requests))
    return judgement


def _judge_on_axis(fold: Fold, tally: Tally) -> Judgement | None:
    if not tally.start.length:
        return judge_backlog(tally)
    earlier = [other for other in fold.tallies if other.start.trial < tally.start.trial]
    template_tokens = fold.run.calibration.overhead if fold.run.calibration else 0
    return judge_length(tally, earlier, axis_of(fold), template_tokens)


def _more_telling(usual: Judgement, on_axis: Judgement | None) -> Judgement:
    """A failure comes before a doubt, and either before a pass."""
    if on_axis and (on_axis.verdict == "failed" or usual.verdict == "passed"):
        return on_axis
    return usual


def axis_of(fold: Fold) -> Axis:
    return AXES.get(fold.asked.axis, CONCURRENCY)


def judge_trials(fold: Fold) -> list[Judgement]:
    """One for each tally. A ramp that ended with no other failure still fails if no level met a floor."""
    judgements = {tally.start.trial: judge_in_run(fold, tally) for tally in fold.tallies}
    floors = unmet_floors(fold)
    if floors and _ran_its_course(fold) and all(each.verdict != "failed" for each in judgements.values()):
        trial, judgement = _nearest_miss(fold, floors[0])
        judgements[trial] = judgement
    return list(judgements.values())


def unmet_floors(fold: Fold) -> list[Slo]:
    """Those that no level of a ramp has met."""
    levels = _levels(fold)
    return [slo for slo in fold.rules.slos if levels and not slo.statistic and not _is_met(slo, levels)]


def _nearest_miss(fold: Fold, floor: Slo) -> tuple[int, Judgement]:
    """The best level takes the failure. A doubt at any level goes to the last, which speaks for the run."""
    levels = _levels(fold)
    rules = _with_slos(fold.rules, [floor])
    for tally in levels:
        if (judgement := judge(tally, rules)).verdict != "failed":
            return levels[-1].start.trial, judgement
    best = max(levels, key=lambda tally: slo_value(floor, tally) or 0)
    return best.start.trial, judge(best, rules)


def _judge_resent(tally: Tally, rules: Rules) -> Judgement:
    """Suspects are picked for having failed, so neither their speed nor their error rate says anything."""
    judgement = judge(tally, _with_slos(rules, []))
    if not tally.probe or tally.probe.state != "recovered":
        return judgement
    tolerated = judgement.verdict == "failed" and (rules.max_error_rate > 0 or not tally.stats.failures)
    if tolerated or judgement.reason in _NO_DOUBT_WHEN_RESENT:
        return Judgement("passed")
    return judgement


def _levels(fold: Fold) -> list[Tally]:
    """A trial that was cut short has no true throughput."""
    whole = (tally for tally in fold.tallies if tally.end and tally.end.stopped in (None, StopReason.FAILURE))
    return [tally for tally in whole if tally.phase in RAMP_PHASES and not tally.phase.resent]


def _is_lower(one: Tally, other: Tally) -> bool:
    return one.start.level < other.start.level


def _is_met(floor: Slo, tallies: list[Tally]) -> bool:
    return any(floor.holds(slo_value(floor, tally)) for tally in tallies)


def _ran_its_course(fold: Fold) -> bool:
    end = fold.end
    return end is not None and not end.message and end.stop_reason != StopReason.INTERRUPTED


def _with_slos(rules: Rules, slos: list[Slo]) -> Rules:
    narrowed = copy(rules)
    narrowed.slos = slos
    return narrowed
