"""How much a trial's samples say of an SLO."""

import math
from typing import NamedTuple

from fastdigest import TDigest

from loadgen.model.slo import Slo
from loadgen.verdict.chance import is_share_above

_Z = 1.96  # for 95% confidence
_UNSEEN_RISK = 0.05  # that no sample at all lies beyond the percentile
_EXPECTED_BEYOND = 3  # samples, at which that risk is met
_FEWEST_TO_CONFIRM = 100
_FEWEST_FOR_A_MEAN = 5


class Interval(NamedTuple):
    low: float | None = None
    high: float | None = None


def enough_requests(slos: list[Slo]) -> int:
    """To bound every percentile from above: 300 for a p99. 0 where there is none."""
    tails = [1 - slo.quantile for slo in slos if slo.quantile is not None]
    return max((max(_FEWEST_TO_CONFIRM, round(_EXPECTED_BEYOND / tail)) for tail in tails), default=0)


def interval_of(slo: Slo, digest: TDigest) -> Interval:
    """It takes the samples for independent. Those of one batch are not, so it is somewhat too narrow."""
    samples = digest.n_values
    if slo.statistic == "mean" and samples >= _FEWEST_FOR_A_MEAN:
        spread = _Z * digest.std() / math.sqrt(samples)
        return Interval(max(0.0, digest.mean() - spread), digest.mean() + spread)
    share = slo.quantile
    if share is None or not samples:
        return Interval()
    spread = _Z * math.sqrt(share * (1 - share) / samples) + 0.5 / samples
    has_low = (1 - share) ** samples <= _UNSEEN_RISK
    has_high = share**samples <= _UNSEEN_RISK
    return Interval(
        digest.quantile(max(0.0, share - spread)) if has_low else None,
        digest.quantile(min(1.0, share + spread)) if has_high else None,
    )


def is_close(slo: Slo, digest: TDigest) -> bool:
    """Its limit lies within the interval."""
    if digest.is_empty() or slo.statistic == "max":
        return False
    low, high = interval_of(slo, digest)
    return slo.holds(digest.min() if low is None else low) and not slo.holds(digest.max() if high is None else high)


def is_clearly_missed(slo: Slo, digest: TDigest) -> bool:
    """So many samples are over the limit that more would not bring the percentile back."""
    if slo.quantile is None or digest.is_empty():
        return False
    return is_share_above(1 - digest.cdf(slo.limit), 1 - slo.quantile, digest.n_values)
