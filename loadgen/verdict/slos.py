"""Whether a trial or a window met its SLOs."""

from fastdigest import TDigest

from loadgen.errors import StopReason
from loadgen.model.judgement import Judgement, SloBlurred, SloMissed, SloUnmeasured
from loadgen.model.slo import Slo
from loadgen.store.rules import Rules
from loadgen.store.stats import figure
from loadgen.store.tally import Tally
from loadgen.store.timeline import Bucket
from loadgen.verdict.chance import beyond_chance

_NOTICEABLE_LAG_MS = 20  # the monitor's own tick
# A read waits at most about one lag. With the core full, the sampled lag understates it.
_LAGS_WAITED = 1.5
_LAGS_WAITED_WHEN_BUSY = 4
_FEWEST_FOR_A_MEAN = 5
_STANDARD_ERRORS = 3


def slo_value(slo: Slo, tally: Tally) -> float | None:
    if slo.statistic:
        return figure(tally.stats.digests[slo.metric], slo.statistic)
    rate: float | None = getattr(tally.stats.totals(tally.seconds), slo.metric)
    return rate


def judge_slos(tally: Tally, rules: Rules) -> Judgement | None:
    doubt = None
    for slo in rules.slos:
        value = slo_value(slo, tally)
        if value is None:
            doubt = Judgement("inconclusive", StopReason.SLO_UNMEASURED, SloUnmeasured(slo))
        elif not slo.holds(value):
            miss = SloMissed(slo, value)
            if not _may_be_the_client(miss, tally.lag_ms, tally.cpu_bound):
                return Judgement("failed", "slo", miss)
            blurred = SloBlurred(miss, tally.lag_ms, tally.cpu_bound)
            doubt = Judgement("inconclusive", StopReason.CLIENT_SATURATED, blurred)
    return doubt


def window_miss(slo: Slo, window: Bucket, start_s: float) -> SloMissed | None:
    """A window has few samples, and a soak has many windows. So a miss must be more than luck."""
    if not slo.statistic:
        return None
    digest = window.digests[slo.metric]
    value = figure(digest, slo.statistic)
    if value is None or slo.holds(value):
        return None
    miss = SloMissed(slo, value, start_s)
    if _may_be_the_client(miss, window.peak_lag_ms, bool(window.busy_pulses)):
        return None
    return miss if _is_clear(slo, slo.statistic, digest) else None


def _is_clear(slo: Slo, statistic: str, digest: TDigest) -> bool:
    samples = digest.n_values
    if statistic == "mean":
        if samples < _FEWEST_FOR_A_MEAN:
            return False
        return not slo.holds(digest.mean() - _STANDARD_ERRORS * digest.std() / samples**0.5)
    allowed = 0.0 if statistic == "max" else 1 - float(statistic.removeprefix("p")) / 100
    return beyond_chance((1 - digest.cdf(slo.limit)) * samples, samples, allowed)


def _may_be_the_client(miss: SloMissed, lag_ms: float, cpu_bound: bool) -> bool:
    if not miss.slo.statistic:
        return cpu_bound
    if cpu_bound:
        return miss.slo.holds(miss.value - _LAGS_WAITED_WHEN_BUSY * lag_ms)
    return lag_ms >= _NOTICEABLE_LAG_MS and miss.slo.holds(miss.value - _LAGS_WAITED * lag_ms)
