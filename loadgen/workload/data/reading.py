"""What must be settled for a whole file before any row is read: one row cannot show a unit, or what a column holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from loadgen.errors import UsageError
from loadgen.model.format import Json
from loadgen.units import parse_tokens
from loadgen.workload.data.columns import Role, by_role
from loadgen.workload.data.fields import Fields, is_blank, listed, parts_of, path_to, quoted
from loadgen.workload.data.timing import Timing, find_timing


@dataclass(frozen=True)
class Choices:
    """What the user has said of a file."""

    columns: Mapping[str, str] = field(default_factory=dict)  # a name for each role
    time_unit: str | None = None
    skip_bad_rows: bool = False


@dataclass(frozen=True)
class Reading:
    named: Mapping[str, str]
    counts: frozenset[str]  # of the columns that may hold a text or its length, those that hold lengths
    timing: Timing
    table: bool  # its values are all text, and an empty one is a gap


def settle(name: str, sample: Sequence[Json], choices: Choices, table: bool) -> Reading:
    """`sample` is the first entries of the file that is called `name`."""
    named = dict(choices.columns)
    keys = tuple(dict.fromkeys(key for entry in sample for key in entry))
    for role, column in named.items():
        _check_named(name, sample, keys, role, column)
    rows = [Fields(entry, named) for entry in sample]
    roles = by_role(keys)
    either_kind = [*roles.get(Role.INPUT, ()), *roles.get(Role.RESPONSE, ()), *named.values()]
    counts = frozenset(key for key in either_kind if _holds_counts(rows, key))
    timing = find_timing(rows, keys, named.get(Role.TIMESTAMP), choices.time_unit, table)
    return Reading(named, counts, timing, table)


def _check_named(name: str, sample: Sequence[Json], keys: Sequence[str], role: str, column: str) -> None:
    if not keys:
        raise UsageError(f"{name} has no columns for --column to name.", "Leave it out, or add a header row.")
    for part in parts_of(dict.fromkeys(keys), column) if role == Role.PROMPT else [column]:
        if not any(path_to(entry, part) for entry in sample):
            raise UsageError(f"--column {role}: {name} has no column {quoted(part)}.", f"It has {listed(keys)}.")


def _holds_counts(rows: Sequence[Fields], key: str) -> bool:
    """By a majority: an answer may be a number, and a length may be mistyped."""
    values = [value for row in rows if not is_blank(value := row.peek(key))]
    return sum(map(_is_count, values)) > len(values) / 2


def _is_count(value: object) -> bool:
    try:
        parse_tokens(value)
    except ValueError:
        return False
    return True
