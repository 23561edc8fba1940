"""Durations and counts as people write them."""

import math
import re

_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_PART = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ms|s(?:ec)?|m(?:in)?|h(?:r)?|d)\s*")
_GROUPED = re.compile(r"\d{1,3}(?:[,_' \u00a0\u202f]\d{3})+(?:\.0+)?")


def parse_duration(value: object) -> float:
    """Seconds from `90s`, `1h30m`, `250ms` or a bare number of seconds."""
    text = str(value).strip().lower()
    if text and not _PART.sub("", text):
        return sum(float(n) * _SECONDS.get(unit, _SECONDS[unit[0]]) for n, unit in _PART.findall(text))
    try:
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise ValueError(f"{value!r} is not a duration; write it like 90s, 15m, 8h or 1h30m")


def parse_count(value: object, kilo: int = 1000) -> int:
    """A whole number from `8192`, `8,192`, `8192.0` or `8k`."""
    text = str(value).strip().lower()
    if text.isascii() and text.isdigit():
        return int(text)
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise ValueError(f"{value!r} could be a fraction or thousands; write it without the dot")
    if _GROUPED.fullmatch(text):
        return int(re.sub(r"\D", "", text.partition(".")[0]))
    scale = {"k": kilo, "m": kilo * kilo}.get(text[-1:], 1)
    try:
        number = float(text[:-1] if scale > 1 else text) * scale
        if 0 <= number < math.inf and (scale > 1 or number.is_integer()):
            return round(number)
    except ValueError:
        pass
    raise ValueError(f"{value!r} is not a whole number of 0 or more; write it like 512, 8,192 or 8k")


def parse_tokens(value: object) -> int:
    """As `parse_count`, but `8k` is 8,192: that is how context windows are named."""
    return parse_count(value, kilo=1024)


def show_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g}ms" if seconds < 0.1 else f"{seconds * 1000:.0f}ms"
    if seconds < 60:
        return f"{seconds:.3g}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02}s" if rest else f"{minutes}m"
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if minutes else f"{hours}h"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def show_change(measure: str, before: float, after: float) -> str:
    if measure == "output_tokens_per_s":
        return f"throughput went from {before:,.1f} to {after:,.1f} tokens/s"
    name = "latency" if measure == "latency_ms" else measure.removesuffix("_ms").upper()
    return f"{name} went from {show_duration(before / 1000)} to {show_duration(after / 1000)}"
