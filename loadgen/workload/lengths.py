"""A length in tokens: fixed, a range, a share of the context window, or a distribution."""

import math
import random
import re
from dataclasses import dataclass

from loadgen.units import parse_tokens

FORMS = "512, 100..900, 80%..95% or {median: 1000, p99: 4000}"
_Z99 = 2.3263


@dataclass(frozen=True)
class Length:
    """Bounds are tokens when int and a share of the window when float. Skewed: the median and p99."""

    low: int | float
    high: int | float
    skewed: bool = False

    def bounds(self, window: int) -> tuple[int, int]:
        low, high = (n if isinstance(n, int) else max(1, round(n * window)) for n in (self.low, self.high))
        return low, max(low, high)

    def draw(self, rng: random.Random, window: int) -> int:
        low, high = self.bounds(window)
        if not self.skewed:
            return low if low == high else rng.randint(low, high)
        drawn = rng.lognormvariate(math.log(low), math.log(high / low) / _Z99)
        return max(1, round(min(drawn, self.longest(window))))

    def longest(self, window: int) -> int:
        high = self.bounds(window)[1]
        return 2 * high if self.skewed else high

    def stored(self) -> str | dict[str, str]:
        low, high = (str(n) if isinstance(n, int) else f"{n * 100:.10g}%" for n in (self.low, self.high))
        if self.skewed:
            return {"median": low, "p99": high}
        return low if low == high else f"{low}..{high}"

    def __str__(self) -> str:
        form = self.stored()
        return form if isinstance(form, str) else f"median {form['median']}, p99 {form['p99']}"


def parse_length(value: object, least: int = 1) -> Length:
    if isinstance(value, Length):
        return value
    if isinstance(value, dict):
        fields = {str(key).lower(): item for key, item in value.items()}
        if set(fields) != {"median", "p99"}:
            raise ValueError(f"a distribution has the keys median and p99, not {', '.join(fields) or 'none'}")
        parts = [fields["median"], fields["p99"]]
    elif isinstance(value, list | tuple):
        parts = list(value)
    else:
        parts = re.split(r"\s*(?:\.{2,3}|\u2026|(?<=[\dkK%\s])[-\u2013])\s*", str(value).strip())
    if not 1 <= len(parts) <= 2 or isinstance(value, bool):
        raise ValueError(f"{value!r} is not a length; write {FORMS}")
    low, high = (_bound(part, least) for part in (parts[0], parts[-1]))
    if type(low) is type(high) and low > high:
        raise ValueError(f"{value!r} runs backwards; put the smaller number first")
    return Length(low, high, isinstance(value, dict))


def _bound(part: object, least: int) -> int | float:
    text = str(part).strip()
    if share := re.fullmatch(r"(\d+(?:[.,]\d+)?)\s*%", text):
        if not 0 < (percent := float(share[1].replace(",", "."))) <= 100:
            raise ValueError(f"{text} of the window is not possible; stay above 0% and at most 100%")
        return percent / 100
    if not re.match(r"\d", text):
        raise ValueError(f"{text!r} is not a length; write {FORMS}")
    if (tokens := parse_tokens(text)) < least:
        raise ValueError(f"must be at least {least}")
    return tokens
