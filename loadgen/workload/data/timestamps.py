"""One timestamp as seconds, however it is spelt."""

import math
import re
from datetime import UTC, datetime

from msgspec import Struct

_HOUR_S = 3600
_DAY_S = 86_400
_FINE_EPOCH_FROM = 1e11  # as seconds since 1970 this is the year 5138, so it counts something finer
_EPOCH_LOG10 = 9.2  # of the seconds since 1970, in our time
# A spreadsheet counts days since 1900. These are the years 1982 and 2119.
_FIRST_DAY_NUMBER = 30_000
_LAST_DAY_NUMBER = 80_000
_MONTHS = 12
_ANY_DAY = datetime(2000, 1, 1)  # for a time with no date: today would change at midnight

_NUMBER = re.compile(r"-?[\d.,' \u00a0\u202f]+(?:[eE][-+]?\d+)?")
_GROUPING_MARK = re.compile(r"[' \u00a0\u202f]")
_GROUPED_BY_COMMAS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_GROUPED_BY_DOTS = re.compile(r"-?\d{1,3}((\.\d{3}){2,}|(\.\d{3})+,\d+)")
_SHORT_DATE = re.compile(r"(\d{1,2})[/.-](\d{1,2})[/.-]\d{2}")
_MINUTES = re.compile(r"(\d\d):(\d\d[.,]\d+)")  # what Excel leaves of a time with a fraction
_TIME_OF_DAY = re.compile(r"[\d:.,]+( ?[ap]m)?", re.IGNORECASE)


class Scale(Struct, frozen=True):
    """What a bare number counts."""

    unit_s: float
    may_be_days: bool = False


MILLISECONDS = Scale(0.001)
SECONDS = Scale(1.0)
SECONDS_OR_DAYS = Scale(1.0, may_be_days=True)


class Timestamp(Struct, frozen=True):
    """Seconds by each reading of a date such as 01/02/2024. None where that reading is not possible."""

    month_first: float | None
    day_first: float | None
    period: float | None = None  # a time with no date starts again after this many seconds


def read_timestamp(value: object, scale: Scale) -> Timestamp:
    text = str(value).strip()
    number = _number(text)
    if number is not None:
        return _unambiguous(number * _unit_s(number, scale))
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


def _number(text: str) -> float | None:
    """A number as any country writes it. 01.02.2024 is a date."""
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


def _unit_s(number: float, scale: Scale) -> float:
    """A number's size can overrule its column, since logs and spreadsheets each count in their own way."""
    if number > _FINE_EPOCH_FROM:
        thousands = round((math.log10(number) - _EPOCH_LOG10) / 3)  # 1 for milliseconds, 2 for microseconds
        return 10.0 ** (-3 * thousands)
    if scale.may_be_days and _FIRST_DAY_NUMBER < number < _LAST_DAY_NUMBER:
        return _DAY_S
    return scale.unit_s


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
