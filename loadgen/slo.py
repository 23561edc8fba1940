"""Service-level objectives: `ttft.p99<2s`."""

import operator
import re
from typing import NamedTuple

from loadgen.model import Json, Record
from loadgen.units import parse_duration, show_duration

TIMINGS = ("ttft", "tpot", "itl", "latency")
RATES = ("requests_per_s", "output_tokens_per_s")
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_FORM = re.compile(r"([a-z0-9_]+?)(_ms)?(?:\.(mean|max|p\d{1,2}(?:\.\d+)?))?(<=?|>=?)(.+)")


class Slo(NamedTuple):
    text: str
    metric: str  # a key of the stats
    statistic: str | None
    sign: str
    limit: float  # milliseconds, or per second

    def holds(self, value: float | None) -> bool:
        return value is not None and bool(_OPERATORS[self.sign](value, self.limit))

    def met_by(self, record: Record) -> bool:
        """For goodput. A figure that this request does not have is not held against it."""
        value = getattr(record, self.metric, None)
        return value is None or self.holds(value)

    def show(self, value: float) -> str:
        return show_duration(value / 1000) if self.statistic else f"{value:,.1f}"

    def stored(self) -> Json:
        return {"slo": self.text, "metric": self.metric, "statistic": self.statistic, "limit": self.limit}


def parse_slo(text: str) -> Slo:
    plain = text.replace(" ", "").lower()
    found = _FORM.fullmatch(plain)
    if found and found[1] in TIMINGS and found[3] and found[4][0] == "<":
        bare = re.fullmatch(r"[\d.]+", found[5])
        if bare and not found[2]:
            raise ValueError(f"{text!r} needs a unit, such as {found[5]}ms or {found[5]}s")
        limit = float(found[5]) if bare else parse_duration(found[5]) * 1000
        return Slo(plain, f"{found[1]}_ms", found[3], found[4], limit)
    if found and found[1] in RATES and found[4][0] == ">" and re.fullmatch(r"\d+\.?\d*", found[5]):
        return Slo(plain, found[1], None, found[4], float(found[5]))
    raise ValueError(
        f"{text!r} is not an SLO; write it in quotes, like 'ttft.p99<2s' or 'output_tokens_per_s>100' "
        f"(timings: {', '.join(TIMINGS)}; statistics: mean, max, p50, p99 and so on)"
    )
