"""One timestamp as seconds, however it is spelt."""

import math
import re
from datetime import UTC, datetime

from msgspec import Struct

_HOUR_S = 3600
_DAY_S = 86_400
_MONTHS = 12
_ANY_DAY = datetime(2000, 1, 1)  # for a time with no date: today would change at midnight

_NUMBER = re.compile(r"-?[\d.,' \u00a0\u202f]+(?:[eE][-+]?\d+)?")
_GROUPING_MARK = re.compile(r"[' \u00a0\u202f]")
_GROUPED_BY_COMMAS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_GROUPED_BY_DOTS = re.compile(r"-?\d{1,3}((\.\d{3}){2,}|(\.\d{3})+,\d+)")
_SHORT_DATE = re.compile(r"(\d{1,2})[/.-](\d{1,2})[/.-]\d{2}")
_MINUTES = re.compile(r"(\d\d):(\d\d[.,]\d+)")  # what Excel leaves of a time with a fraction
_TIME_OF_DAY = re.compile(r"[\d:.,]+( ?[ap]m)?", re.IGNORECASE)


class Timestamp(Struct, frozen=True):
    """Seconds by each reading of a date such as 01/02/2024. None where that reading is not possible."""

    month_first: float | None
    day_first: float | None
    period: float | None = None  # a time with no date starts again after this many seconds


def read_timestamp(value: object, unit_s: float) -> Timestamp:
    """`unit_s` is what a bare number counts."""
    text = str(value).strip()
    number = as_number(text)
    if number is not None:
        return _unambiguous(number * unit_s)
    minutes = _MINUTES.fullmatch(text)
    if minutes:
        seconds = int(minutes[1]) * 60 + float(minutes[2].replace(",", "."))
        return _unambiguous(seconds, period=_HOUR_S)
    try:
        return _unambiguous(_epoch_seconds(datetime.fromisoformat(text)))
    except ValueError:
        return _loose_date(text)


def _unambiguous(seconds: float, period: float | None = None) -> Timestamp:
    return Timestamp(seconds, seconds, period)


def as_number(text: str) -> float | None:
    """A number as any country writes it. 01.02.2024 is a date."""
    text = text.strip()
    if not _NUMBER.fullmatch(text) or _SHORT_DATE.match(text):
        return None
    text = _GROUPING_MARK.sub("", text)
    if _GROUPED_BY_COMMAS.fullmatch(text):
        text = text.replace(",", "")
    elif _GROUPED_BY_DOTS.fullmatch(text):
        text = text.replace(".", "")
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    if not math.isfinite(number):
        return None
    return number


def _loose_date(text: str) -> Timestamp:
    short_date = _SHORT_DATE.match(text)
    if short_date:
        return _both_readings(text, int(short_date[1]), int(short_date[2]))
    seconds = _parse(text, day_first=False)
    if _TIME_OF_DAY.fullmatch(text):
        return _unambiguous(seconds, period=_DAY_S)
    return _unambiguous(seconds)


def _both_readings(text: str, first: int, second: int) -> Timestamp:
    month_first = None
    if first <= _MONTHS:
        month_first = _parse(text, day_first=False)
    day_first = None
    if second <= _MONTHS:
        day_first = _parse(text, day_first=True)
    return Timestamp(month_first, day_first)


def _parse(text: str, day_first: bool) -> float:
    from dateutil import parser  # slow to import, and few files need it

    try:
        if re.search(r"\d", text):  # dateutil would take "May" or "Monday" for a date
            moment = parser.parse(text, dayfirst=day_first, default=_ANY_DAY, tzinfos=_zone_offset)
            return _epoch_seconds(moment)
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{text!r} is not a timestamp; write seconds, or a date like 2024-05-12 18:17:03.97")


def _zone_offset(name: str | None, offset: int | None) -> int:
    """A zone that is only named counts as UTC, since only differences matter."""
    return offset or 0


def _epoch_seconds(moment: datetime) -> float:
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=UTC)
    return moment.timestamp()
