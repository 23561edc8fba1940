"""Whether a trial or a window met its SLOs."""

from fastdigest import TDigest

from loadgen.errors import StopReason
from loadgen.model.judgement import Judgement, SloBlurred, SloBunched, SloMissed, SloUnmeasured
from loadgen.model.slo import Slo
from loadgen.store.lags import Lags
from loadgen.store.rules import Rules
from loadgen.store.stats import figure
from loadgen.store.tally import Tally
from loadgen.store.timeline import Bucket
from loadgen.verdict.buffering import STREAM_MEASURES, is_buffered, is_bunched
from loadgen.verdict.chance import beyond_chance
from loadgen.verdict.lag import Delay, delay_of, hidden_gap_ms, highest_rate, lowest_timing

_GAPS = ("tpot_ms", "itl_ms")
_FEWEST_FOR_A_MEAN = 5
_STANDARD_ERRORS = 3


def slo_value(slo: Slo, tally: Tally) -> float | None:
    if _is_hidden(slo, tally):
        return None
    if slo.statistic:
        return figure(tally.stats.digests[slo.metric], slo.statistic)
    rate: float | None = getattr(tally.stats.totals(tally.seconds), slo.metric)
    return rate


def judge_slos(tally: Tally, rules: Rules) -> Judgement | None:
    """A clear miss of one stands, whatever is in doubt about another."""
    found = [judgement for slo in rules.slos if (judgement := _judge_slo(slo, tally))]
    return min(found, key=lambda judgement: judgement.verdict != "failed", default=None)


def _judge_slo(slo: Slo, tally: Tally) -> Judgement | None:
    delay = delay_of(tally)
    if _is_hidden(slo, tally):
        return Judgement("inconclusive", StopReason.BUFFERED, SloBunched(slo, buffered=True))
    value = slo_value(slo, tally)
    if value is None:
        return Judgement("inconclusive", StopReason.SLO_UNMEASURED, SloUnmeasured(slo))
    if slo.holds(value):
        if _may_be_flattered(slo, value, tally):
            return Judgement("inconclusive", StopReason.CLIENT_SATURATED, SloBunched(slo, buffered=False))
        return None
    miss = SloMissed(slo, value)
    if slo.statistic:
        best = lowest_timing(tally.stats, slo.metric, slo.statistic, delay)
    else:
        best = highest_rate(value, tally.stats, tally.seconds, delay)
    if slo.holds(best):
        blurred = SloBlurred(miss, tally.lag_ms, tally.cpu_bound or tally.kept_users_waiting)
        return Judgement("inconclusive", StopReason.CLIENT_SATURATED, blurred)
    return Judgement("failed", "slo", miss)


def _may_be_flattered(slo: Slo, value: float, tally: Tally) -> bool:
    """Tokens that were read late look quick."""
    if slo.metric not in _GAPS or not slo.statistic:
        return False
    hidden_ms = hidden_gap_ms(tally.stats, slo.metric, slo.statistic, tally.lags)
    return is_bunched(tally.stats) or not slo.holds(value + hidden_ms)


def _is_hidden(slo: Slo, tally: Tally) -> bool:
    return slo.metric in STREAM_MEASURES and is_buffered(tally.stats, delay_of(tally))


def window_miss(slo: Slo, window: Bucket, start_s: float) -> SloMissed | None:
    """A window has few samples, and a soak has many windows. So a miss must be more than luck."""
    if not slo.statistic or (slo.metric in STREAM_MEASURES and is_bunched(window)):
        return None
    digest = window.digests[slo.metric]
    value = figure(digest, slo.statistic)
    if value is None or slo.holds(value):
        return None
    delay = Delay(Lags([window.peak_lag_ms]), cpu_bound=bool(window.busy_pulses))
    if slo.holds(lowest_timing(window, slo.metric, slo.statistic, delay)):
        return None
    return SloMissed(slo, value, start_s) if _is_clear(slo, slo.statistic, digest) else None


def _is_clear(slo: Slo, statistic: str, digest: TDigest) -> bool:
    samples = digest.n_values
    if statistic == "mean":
        if samples < _FEWEST_FOR_A_MEAN:
            return False
        return not slo.holds(digest.mean() - _STANDARD_ERRORS * digest.std() / samples**0.5)
    allowed = 0.0 if statistic == "max" else 1 - float(statistic.removeprefix("p")) / 100
    return beyond_chance((1 - digest.cdf(slo.limit)) * samples, samples, allowed)
