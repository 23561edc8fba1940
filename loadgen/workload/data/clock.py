"""A trace's timestamps as seconds, however they are spelt."""

import math
import re
from datetime import UTC, datetime

_NUMBER = re.compile(r"-?[\d.,' \u00a0\u202f]+(?:[eE][-+]?\d+)?")
_SLASHED = re.compile(r"\d{1,2}[/.-]\d{1,2}[/.-]\d{2}")
_MINUTES = re.compile(r"(\d\d):(\d\d[.,]\d+)")  # what Excel leaves of a time with a fraction


class Clock:
    """Reads one file's timestamps in order. Only the differences between them matter."""

    def __init__(self) -> None:
        self._readings: list[float | None] = []
        self._now = 0.0

    def read(self, value: object, unit: float, dated: bool = False) -> float:
        """`unit` is the seconds in one step of a bare number. `dated`: this column usually holds dates."""
        readings, wrap = _readings(value, unit, dated)
        if not self._readings:
            self._readings = readings
            return 0.0
        # 01/02/2024 has two readings. Rows are close in time, so the smaller step is the true one.
        steps = [
            new - old for new, old in zip(readings, self._readings, strict=True) if new is not None and old is not None
        ]
        if not steps:
            raise ValueError(f"the timestamp {value!r} puts day and month the other way round than those before")
        step = min(steps, key=abs)
        self._now += step + wrap if wrap and step < -wrap / 2 else step
        self._readings = readings
        return self._now


def _readings(value: object, unit: float, dated: bool) -> tuple[list[float | None], float]:
    """Seconds read month first and day first, and the period at which a time with no date wraps."""
    text = str(value).strip()
    if (number := _number(text)) is not None:
        if number > 1e11:  # since 1970, in milliseconds or finer
            unit = 10.0 ** -(3 * round((math.log10(number) - 9.2) / 3))
        elif dated and 30_000 < number < 80_000:  # a spreadsheet's day number
            unit = 86_400
        return [number * unit] * 2, 0
    if found := _MINUTES.fullmatch(text):
        return [int(found[1]) * 60 + float(found[2].replace(",", "."))] * 2, 3600
    try:
        return [_seconds(datetime.fromisoformat(text))] * 2, 0
    except ValueError:
        pass
    if _SLASHED.match(text):
        first, second = map(int, re.findall(r"\d+", text)[:2])
        return [_parse(text, False) if first <= 12 else None, _parse(text, True) if second <= 12 else None], 0
    return [_parse(text, False)] * 2, 86_400 if re.fullmatch(r"[\d:.,]+( ?[ap]m)?", text, re.I) else 0


def _number(text: str) -> float | None:
    if not _NUMBER.fullmatch(text) or _SLASHED.match(text):
        return None
    text = re.sub(r"[' \u00a0\u202f]", "", text)
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text):
        text = text.replace(",", "")
    elif re.fullmatch(r"-?\d{1,3}((\.\d{3}){2,}|(\.\d{3})+,\d+)", text):
        text = text.replace(".", "")
    try:
        return number if math.isfinite(number := float(text.replace(",", "."))) else None
    except ValueError:
        return None


def _parse(text: str, day_first: bool) -> float:
    from dateutil import parser

    try:
        if re.search(r"\d", text):
            return _seconds(parser.parse(text, dayfirst=day_first, default=datetime(2000, 1, 1), tzinfos=_zone))
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{text!r} is not a timestamp; write seconds, or a date like 2024-05-12 18:17:03.97")


def _zone(name: str | None, offset: int | None) -> int:
    return offset or 0


def _seconds(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
