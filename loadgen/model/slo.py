"""Service-level objectives: `ttft.p99<2s`."""

import operator
import re
from typing import NamedTuple

from loadgen.model.record import Record
from loadgen.units import parse_duration

TIMINGS = ("ttft", "tpot", "itl", "latency")
RATES = ("requests_per_s", "output_tokens_per_s")
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CEILING = re.compile(rf"({'|'.join(TIMINGS)})(_ms)?\.(mean|max|p\d{{1,2}}(?:\.\d+)?)(<=?)(.+)")
_FLOOR = re.compile(rf"({'|'.join(RATES)})(?:_ms)?(?:\.(?:mean|max|p[\d.]+))?(>=?)(\d+\.?\d*)")


class Slo(NamedTuple):
    text: str
    metric: str  # a key of the totals
    statistic: str | None  # None for a rate
    sign: str
    limit: float  # milliseconds, or per second

    @property
    def quantile(self) -> float | None:
        """0.99 for a p99. None for any statistic that is no percentile."""
        if self.statistic in (None, "mean", "max"):
            return None
        return float(str(self.statistic).removeprefix("p")) / 100

    def holds(self, value: float | None) -> bool:
        return value is not None and bool(_OPERATORS[self.sign](value, self.limit))

    def met_by(self, record: Record) -> bool:
        """For goodput. A figure that this request does not have is not held against it."""
        value = getattr(record, self.metric, None)
        return value is None or self.holds(value)


def parse_slo(text: str) -> Slo:
    plain = text.replace(" ", "").lower()
    if found := _CEILING.fullmatch(plain):
        timing, in_ms, statistic, sign, limit = found.groups()
        return Slo(plain, f"{timing}_ms", statistic, sign, _milliseconds(limit, bool(in_ms), text))
    if found := _FLOOR.fullmatch(plain):
        rate, sign, limit = found.groups()
        return Slo(plain, rate, None, sign, float(limit))
    raise ValueError(
        f"{text!r} is not an SLO; write it in quotes, like 'ttft.p99<2s' or 'output_tokens_per_s>100' "
        f"(timings: {', '.join(TIMINGS)}; statistics: mean, max, p50, p99 and so on)"
    )


def _milliseconds(limit: str, in_ms: bool, text: str) -> float:
    if not re.fullmatch(r"[\d.]+", limit):
        return parse_duration(limit) * 1000
    if not in_ms:
        raise ValueError(f"{text!r} needs a unit, such as {limit}ms or {limit}s")
    return float(limit)
