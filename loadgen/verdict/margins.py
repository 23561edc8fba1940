"""How sure a ramp can be of a trial that was judged as a whole: by an SLO, or by its backlog."""

from loadgen.model.judgement import BacklogGrew, Judgement
from loadgen.model.slo import Slo
from loadgen.store.rules import Rules
from loadgen.store.tally import Tally
from loadgen.verdict import samples
from loadgen.verdict.backlog import growth_of
from loadgen.verdict.slos import slo_value

_BACKLOG_SHARE = 1 / 3  # of a full trial. Before that, a batch that is still filling up looks like overload.


def is_clear_miss(tally: Tally, rules: Rules, full_size: int) -> bool:
    """More requests would not change it."""
    if any(samples.is_clearly_missed(slo, tally.stats.digests[slo.metric]) for slo in _timings(rules)):
        return True
    growth = growth_of(tally)
    long_enough = tally.stats.requests >= _BACKLOG_SHARE * full_size
    return bool(growth and (growth.is_hopeless or (growth.is_clear and long_enough)))


def needs_more(tally: Tally, rules: Rules, judgement: Judgement) -> bool:
    """A short trial's miss may be luck. A pass may be too, but the level that is named is confirmed anyway."""
    full_size = tally.start.full_size
    missed = judgement.reason == "slo" or isinstance(judgement.detail, BacklogGrew)
    if not (full_size and missed and tally.stats.requests < full_size):
        return False
    only_percentiles = all(slo.quantile is not None for slo in _missed(tally, rules))
    return only_percentiles and not is_clear_miss(tally, rules, full_size)


def is_close(tally: Tally, rules: Rules, judgement: Judgement) -> bool:
    """Luck could have turned its verdict."""
    growth = growth_of(tally)
    if judgement.is_narrow_miss:
        return True
    if judgement.verdict == "passed":
        return bool(growth and growth.is_close) or any(_is_close(slo, tally) for slo in _timings(rules))
    if judgement.reason == "backlog":
        return bool(growth and not growth.is_clear and growth.is_close)
    return judgement.reason == "slo" and all(_is_close(slo, tally) for slo in _missed(tally, rules))


def may_not_repeat(tally: Tally, rules: Rules, judgement: Judgement) -> bool:
    """Wider than close: near its limit a queue wanders, by how much one trial cannot tell."""
    growth = growth_of(tally)
    wanders = judgement.reason == "backlog" and not (growth and growth.is_hopeless)
    return wanders or is_close(tally, rules, judgement)


def _timings(rules: Rules) -> list[Slo]:
    return [slo for slo in rules.slos if slo.statistic]


def _missed(tally: Tally, rules: Rules) -> list[Slo]:
    return [slo for slo in rules.slos if not slo.holds(slo_value(slo, tally))]


def _is_close(slo: Slo, tally: Tally) -> bool:
    return bool(slo.statistic) and samples.is_close(slo, tally.stats.digests[slo.metric])
