"""Which column holds a trace's times, and what they count. Few files say, and a wrong guess is off by a thousand."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import pairwise
from statistics import median

from loadgen.workload.data.columns import Role, by_role, plain
from loadgen.workload.data.fields import Fields, is_blank
from loadgen.workload.data.timestamps import as_number, read_timestamp

UNIT_S = {"days": 86_400.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_SUFFIXES = {"s": "s|secs?|seconds", "ms": "ms|msecs?|millis|milliseconds", "us": "us|[µμ]s|micros", "ns": "ns|nanos"}
_WORDS = re.compile(r"[A-Z]?[a-zµμ]+|[A-Z]+")
_EPOCH_S = (9e8, 4e9)  # the years 1998 to 2096
_DAY_NUMBERS = (30_000, 80_000)  # a spreadsheet counts days since 1900. These are the years 1982 and 2119.
# The usual step from one arrival to the next, as the file writes it.
_MOST_DAYS = 0.002  # three minutes. As seconds it would be 500 requests in each.
_MOST_SECONDS = 60  # no load test sends less than a request a minute
_MOST_SECONDS_IN_JSON = 10  # where milliseconds are the custom, it takes more to overrule them
_MILLISECONDS = (50, 60_000)  # smaller whole steps are as likely to be seconds, and larger ones microseconds


class Clue(StrEnum):
    """What told the unit."""

    FLAG = auto()
    DATES = auto()
    NAME = auto()
    SIZE = auto()
    FORMAT = auto()
    STEPS = auto()
    NONE = auto()  # so the unit is only the custom, and the times must not be followed


@dataclass(frozen=True)
class Timing:
    column: str = "timestamp"
    unit: str = "ms"
    clue: Clue = Clue.FORMAT
    step: float = 0.0  # the median, as written
    rivals: tuple[str, ...] = ()  # where several columns could hold the times
    delays: bool = False  # the column holds the pause before each row

    def unit_of_delay(self, key: str) -> str:
        """aiperf's are milliseconds, whatever the timestamps beside them are."""
        if self.delays or self.clue is Clue.FLAG:
            return self.unit
        return _unit_in(key) or "ms"


def find_timing(
    rows: Sequence[Fields], keys: tuple[str, ...], named: str | None, unit: str | None, table: bool
) -> Timing:
    roles = by_role(keys)
    stamps = [named] if named else roles.get(Role.TIMESTAMP) or _moments(rows, roles.get(Role.MOMENT, []))
    columns = list({plain(key): key for key in stamps or roles.get(Role.DELAY, [])}.values())
    if not columns:  # later rows, or the turns of a conversation, may still have times
        return Timing(unit=unit, clue=Clue.FLAG) if unit else Timing()
    column = columns[0]
    values = _values(rows, column)
    numbers = [number for value in values if (number := as_number(str(value))) is not None]
    steps = [abs(new - old) for old, new in pairwise(numbers)] if stamps else numbers
    step = median([step for step in steps if step > 0] or [0.0])
    if len(numbers) < len(values) / 2:
        unit, clue = unit or "s", Clue.DATES
    elif unit:
        clue = Clue.FLAG
    else:
        unit, clue = _stated_unit(column, numbers, step) or _likely_unit(keys, numbers, step, table and bool(stamps))
    return Timing(column, unit, clue, step, tuple(columns) if len(columns) > 1 else (), delays=not stamps)


def _values(rows: Sequence[Fields], key: str) -> list[object]:
    return [value for row in rows if not is_blank(value := row.peek(key))]


def _moments(rows: Sequence[Fields], keys: list[str]) -> list[str]:
    """A data set's `created_at` may hold anything, and must not make its rows bad."""
    return [key for key in keys if all(_is_time(row.peek(key)) for row in rows)]


def _is_time(value: object) -> bool:
    try:
        read_timestamp(value, 1.0)
    except ValueError:
        return False
    return True


def _unit_in(column: str) -> str | None:
    """As in timestamp_ms, timeMs or "Time (s)"."""
    words = _WORDS.findall(column)
    for unit, suffix in _SUFFIXES.items():
        if words and re.fullmatch(suffix, words[-1].lower()):
            return unit
    return "ms" if plain(column) in ("timestampms", "timems") else None


def _stated_unit(column: str, numbers: list[float], step: float) -> tuple[str, Clue] | None:
    if unit := _unit_in(column):
        return unit, Clue.NAME
    middle = median(numbers or [0.0])
    for unit in _SUFFIXES:
        if _EPOCH_S[0] < middle * UNIT_S[unit] < _EPOCH_S[1] and min(numbers) > middle / 2:
            return unit, Clue.SIZE
    if _DAY_NUMBERS[0] < middle < _DAY_NUMBERS[1] and 0 < step < _MOST_DAYS:
        return "days", Clue.SIZE
    return None


def _likely_unit(keys: tuple[str, ...], numbers: list[float], step: float, table: bool) -> tuple[str, Clue]:
    """By the public trace that it resembles. Otherwise by the custom of its format, if that gives a likely pace."""
    names = set(map(plain, keys))
    custom = "s" if table else "ms"
    if names & {"logtype", "requesttokens", "parentchatid"}:  # BurstGPT, Bailian
        return "s", Clue.FORMAT
    if 0 < step <= _MOST_SECONDS_IN_JSON and not all(number.is_integer() for number in numbers):
        return "s", Clue.STEPS
    if "hashids" in names:  # Mooncake
        return "ms", Clue.FORMAT
    if not step:  # all at once, in any unit
        return custom, Clue.FORMAT
    likely = step <= _MOST_SECONDS if table else _MILLISECONDS[0] <= step <= _MILLISECONDS[1]
    return custom, Clue.STEPS if likely else Clue.NONE
