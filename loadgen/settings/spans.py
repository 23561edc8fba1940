"""Options that are written LOW..HIGH. They are stored as text, so that a command line can be made from them again."""

import re
from typing import NamedTuple

from loadgen.model.axis import Axis
from loadgen.units import LONGEST_S, parse_count, parse_duration, parse_tokens, within

_MARK = re.compile(r"\s*(?:\.{2,3}|\u2026|(?<=[\w\s])(?<![eE])[-\u2013])\s*")
MOST_IN_FLIGHT = 1_000_000  # more than any cluster of workers has ports for
LOWEST_RATE = 1e-6
HIGHEST_RATE = 1e6  # more than any cluster of workers can send
_LONGEST = 16 << 20  # tokens, as for a window


class Span(NamedTuple):
    low: float
    high: float


def parse_level(value: object, axis: Axis) -> float:
    if axis.length:
        return within(parse_tokens(value), 1, _LONGEST)
    if axis.whole:
        return within(parse_count(value), 1, MOST_IN_FLIGHT)
    text = str(value).strip().removesuffix("/s")
    is_number = re.fullmatch(r"\d*\.?\d+(e-?\d+)?", text)
    return within(float(text) if is_number else parse_count(text), LOWEST_RATE, HIGHEST_RATE)


def parse_range(value: object, axis: Axis) -> Span:
    ends = _ends(value)
    if len(ends) != 2:
        raise ValueError("write it as LOW..HIGH, such as 1k..32k or 0.5..20")
    return _rising(value, *(parse_level(end, axis) for end in ends))


def parse_think_time(value: object) -> Span:
    """Seconds, from `2s` or `1s..5s`."""
    ends = _ends(value)
    if len(ends) > 2 or (len(ends) == 2 and _lacks_its_unit(ends)):
        raise ValueError("write it as 2s or 1s..5s, with a unit on each number")
    seconds = [within(parse_duration(end), 0, LONGEST_S, " seconds") for end in ends]
    return _rising(value, seconds[0], seconds[-1])


def _lacks_its_unit(ends: list[str]) -> bool:
    """100..500ms would start at 100 seconds."""
    low, high = ends
    return bool(re.fullmatch(r"[\d.]*[1-9][\d.]*", low)) and not re.fullmatch(r"[\d.]+\s*s?", high)


def _ends(value: object) -> list[str]:
    if isinstance(value, list | tuple):
        return list(map(str, value))
    return _MARK.split(str(value).strip())


def _rising(value: object, low: float, high: float) -> Span:
    if low > high:
        raise ValueError(f"{value!r} runs backwards; put the smaller number first")
    return Span(low, high)
