"""One entry's values by their role, and an account of which were used."""

import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from loadgen.model.format import Json
from loadgen.text import either, one_line
from loadgen.workload.data.columns import Role, by_role, plain
from loadgen.workload.data.row import BadRow, Form, Origin

_NAME_WIDTH = 40
_MOST_NAMES = 20  # in a message
_NAMEABLE = (Role.INPUT_TOKENS, Role.OUTPUT_TOKENS, Role.TIMESTAMP)


class Fields:
    def __init__(self, entry: Json, named: Mapping[str, str]) -> None:
        self.entry = entry
        self.named = named  # by --column
        self.roles = by_role(tuple(entry))
        self.form = Form.TEXT
        self.prompt: list[str] = []
        self.output: str | None = None
        self.measured = False
        self.sent: list[str] = []
        self.used: set[str] = set()
        self.dropped: list[str] = []  # of a body inside the entry

    def key(self, role: Role) -> str | None:
        """The one that has this role. A key that --column names has no other."""
        if role in self.named:
            return self.named[role]
        keys = self.roles.get(role)
        if not keys:
            return None
        if self.named:
            keys = [key for key in keys if plain(key) not in map(plain, self.named.values())]
        filled = [key for key in keys if not is_blank(self.entry[key])]
        if len(filled) > 1:
            raise ambiguous(role, filled)
        return next(iter(filled or keys), None)

    def peek(self, key: str | None) -> Any:
        """None where it is missing."""
        if key is None:
            return None
        if key in self.entry:
            return self.entry[key]
        value: Any = self.entry
        for step in path_to(self.entry, key) or [key]:
            value = value.get(step)
        return value

    def take(self, key: str | None) -> Any:
        if key is not None:
            self.used.update([key] if key in self.entry else path_to(self.entry, key)[:1])
        return self.peek(key)

    def take_prompt(self, key: str) -> Any:
        self.prompt.append(key)
        return self.take(key)

    def origin(self) -> Origin:
        unused = [key for key in self.entry if key and key not in self.used]
        return Origin(
            self.form, tuple(self.prompt), self.output, self.measured, tuple(self.sent), (*unused, *self.dropped)
        )


def path_to(entry: Json, name: str) -> list[str]:
    """The keys that lead to a name as a user types it: in any case, and with dots into objects. Empty if none do."""
    if name in entry:
        return [name]
    first, _, rest = name.partition(".")
    for key, value in entry.items():
        if plain(key) == plain(name):
            return [key]
        if rest and plain(key) == plain(first) and isinstance(value, dict) and (inner := path_to(value, rest)):
            return [key, *inner]
    return []


def parts_of(entry: Json, name: str) -> list[str]:
    """A prompt may be several columns, as in context+question."""
    return [name] if name in entry else name.split("+")


def is_blank(value: object) -> bool:
    """An absent key, a null, an empty cell, or the NaN that a data frame writes for those."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def quoted(name: str) -> str:
    return f'"{one_line(name, _NAME_WIDTH)}"'


def listed(names: Iterable[str], most: int = _MOST_NAMES) -> str:
    shown = [quoted(name) for name in names if name]
    if len(shown) > most:
        return f"{', '.join(shown[:most])} and {len(shown) - most:,} more"
    return ", ".join(shown)


def column_flag(role: str, name: str) -> str:
    return "--column " + shlex.quote(f"{role}={one_line(name, _NAME_WIDTH)}")


def ambiguous(role: Role, keys: Sequence[str]) -> BadRow:
    role = role if role in _NAMEABLE else Role.PROMPT
    keys = keys[:_MOST_NAMES]
    flags = either([column_flag(role, key) for key in keys])
    return BadRow(f"{either(list(map(quoted, keys)))} could give the {role}", f"Choose with {flags}.")
