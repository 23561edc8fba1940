"""How much of a figure the client's own delay could account for. The doubt is as large as the delay, and no larger."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fastdigest import TDigest

from loadgen.model.record import TOGETHER_MS
from loadgen.store.lags import NOTICEABLE_LAG_MS, Lags
from loadgen.store.stats import Stats, figure
from loadgen.store.tally import Tally

# A read waits at most about one lag. With the core full, the sampled lag understates it.
_LAGS_WAITED = 1.5
_LAGS_WAITED_WHEN_BUSY = 4
_NOTICEABLE_SHARE = 0.1  # of a timing. Every machine has short lags, which should not blur every near miss.
_TELLING_SHARE = 0.25  # of the gaps, and of the pulses. Less moves a median no further than to its quartile.


class Delay(NamedTuple):
    """The client's, over the time in which some requests were measured."""

    lags: Lags
    cpu_bound: bool
    waited_s: float = 0.0  # by each user, before it could send again

    def added_ms(self, lag_ms: float, beside_ms: float = math.inf) -> float:
        """The most that this lag adds to one reading of the clock. A short one counts only beside a short timing."""
        if self.cpu_bound:
            return _LAGS_WAITED_WHEN_BUSY * lag_ms
        is_noticeable = lag_ms >= min(NOTICEABLE_LAG_MS, _NOTICEABLE_SHARE * beside_ms)
        return _LAGS_WAITED * lag_ms if is_noticeable else 0.0

    @property
    def lost_s(self) -> float:
        """The most time in which it neither read nor sent."""
        return math.inf if self.cpu_bound else _LAGS_WAITED * self.lags.total_ms / 1000


def delay_of(*tallies: Tally) -> Delay:
    lags = Lags()
    for tally in tallies:
        lags.merge(tally.lags)
    return Delay(lags, any(tally.cpu_bound for tally in tallies), sum(tally.waited_s for tally in tallies))


def highest_rate(rate: float, stats: Stats, seconds: float, delay: Delay) -> float:
    """What a client that was never held up might have measured."""
    # A pulse keeps only its longest lag. One that most pulses had may have met every request of a user.
    rounds = stats.ok / max(1, stats.peak_in_flight)
    lost_s = max(delay.lost_s, delay.waited_s, rounds * delay.added_ms(delay.lags.usual_ms) / 1000)
    if lost_s >= seconds:
        return math.inf
    return rate * seconds / (seconds - lost_s)


def lowest_timing(stats: Stats, measure: str, statistic: str, delay: Delay) -> float:
    """What a client that was never held up might have measured. The measure must have samples."""
    digest = stats.digests[measure]
    if measure != "tpot_ms":
        return _lowest(digest, statistic, stats, delay, share=1.0)
    lowest = _lowest(digest, statistic, stats, delay, _token_share(stats, statistic))
    if _is_tail(statistic):  # which is no lower than the median
        return max(lowest, lowest_timing(stats, measure, "p50", delay))
    return lowest


def hidden_gap_ms(stats: Stats, measure: str, statistic: str, lags: Lags) -> float:
    """The most that late reads took off TPOT or ITL. Tokens that are read together get one time, and so look quick."""
    merged = 0.0 if stats.itl.is_empty() else stats.itl.cdf(TOGETHER_MS)
    if merged < _TELLING_SHARE:
        return _hidden_from_mean_ms(stats, measure, merged, lags) if statistic == "mean" else 0.0
    unread_ms = _LAGS_WAITED * lags.reached_by(_TELLING_SHARE)
    if measure == "itl_ms" and statistic != "mean":
        return 0.0 if statistic == "max" else unread_ms  # gaps that merge leave a longer one
    return unread_ms * _token_share(stats, statistic)  # an answer loses only what came before its first read


def _hidden_from_mean_ms(stats: Stats, measure: str, merged: float, lags: Lags) -> float:
    """Even a few merged gaps move a mean. Each may have been as long as the others, if a lag was long enough."""
    as_the_others_ms = stats.digests[measure].mean() * merged / (1 - merged)
    return min(as_the_others_ms, _LAGS_WAITED * lags.worst_ms * stats.usual_token_share)


def _token_share(stats: Stats, statistic: str) -> float:
    """A delay is spread over an answer's tokens, and a tail may be all short answers."""
    return stats.largest_token_share if _is_tail(statistic) else stats.usual_token_share


def _lowest(digest: TDigest, statistic: str, stats: Stats, delay: Delay, share: float) -> float:
    """Each way to set the worst lags aside gives a bound, so the highest holds."""
    measured_ms = figure(digest, statistic) or 0.0
    span_ms = measured_ms / share  # between the two readings of the clock
    worst_ms = share * delay.added_ms(delay.lags.worst_ms, span_ms)
    bounds = [measured_ms - worst_ms]
    for touched, other_lag_ms in _set_aside(stats, delay):
        rest_ms = share * delay.added_ms(other_lag_ms, span_ms)
        if statistic == "mean":
            bounds.append(digest.mean() - touched * worst_ms - rest_ms)
        elif touched < _quantile(statistic):
            bounds.append(digest.quantile(_quantile(statistic) - touched) - rest_ms)
    return max(bounds)


def _set_aside(stats: Stats, delay: Delay) -> Iterator[tuple[float, float]]:
    """For the worst pulse, the worst two and so on: the share of requests that they touched, and the next lag."""
    lags = delay.lags
    if delay.cpu_bound or not lags.pulses:
        return
    each = stats.peak_in_flight / stats.ok + 1 / lags.pulses  # open when it began, or sent during it
    for count, lag_ms in enumerate(lags.worst[1:], 1):
        yield count * each, lag_ms


def _is_tail(statistic: str) -> bool:
    return _quantile(statistic) > 0.5


def _quantile(statistic: str) -> float:
    named = {"mean": 0.5, "max": 1.0}
    return named.get(statistic) or float(statistic.removeprefix("p")) / 100
