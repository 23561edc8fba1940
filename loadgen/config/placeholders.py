"""Put values into the `{NAME}`s of a shell command, so that the shell reads each as text and nothing else."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from loadgen.errors import UsageError

NAME = r"[A-Za-z_][\w.-]*"
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({NAME})\}}")
_PLAIN = re.compile(r"[\w@%+=:,./-]+", re.ASCII)  # means the same in any quotes, and in none
_VARIABLE_BEFORE = re.compile(r"\$\w+$")
_COMMENT = re.compile(r"(?<![^\s;&|(])#.*")
# Each has rules of its own for quotes, which differ between shells. After one, only plain values are let in.
_MURKY = re.compile(r"`|\$\(\(|\$\{(?!\w+\})")
_MURKY_UNQUOTED = re.compile(r"<<|\$'")
_CASE = re.compile(r"\bcase\s")  # its patterns close brackets that they never opened


class _Slot(NamedTuple):
    name: str
    start: int
    end: int
    quote: str  # the one that is open there, if any
    murky: bool


def names_in_command(command: str) -> list[str]:
    """All that look like placeholders, whether or not the grid has them."""
    return list(dict.fromkeys(slot.name for slot in _slots(command)))


def fill(command: str, values: Mapping[str, str]) -> str:
    """Braces that hold no name of `values` stay as they are."""
    parts = []
    done = 0
    for slot in _slots(command):
        if slot.name in values:
            before = command[done : slot.start]
            parts += [before, _separator(before, slot), _quoted(values[slot.name], slot)]
            done = slot.end
    return "".join([*parts, command[done:]])


def stand_ins(command: str, names: Collection[str]) -> dict[str, str]:
    """Numbers, which no screen for secrets hides, and which are nowhere else in the command."""
    numbers = (str(number) for number in range(73_190_000, 73_199_999) if str(number) not in command)
    return dict(zip(names, numbers, strict=False))


def _separator(before: str, slot: _Slot) -> str:
    """In `$DIR{size}`, the value must not become part of the variable's name."""
    return '""' if slot.quote != "'" and _VARIABLE_BEFORE.search(before) else ""


def _quoted(value: str, slot: _Slot) -> str:
    if _PLAIN.fullmatch(value):
        return value
    if slot.murky:
        raise UsageError(
            f"A value of {{{slot.name}}} needs quoting, which is not safe at that place in the command.",
            f'Begin the command with `VALUE={{{slot.name}}};` and write "$VALUE" there.',
        )
    if slot.quote == "'":
        return value.replace("'", r"'\''")
    if slot.quote == '"':
        return re.sub(r'[\\"$`]', r"\\\g<0>", value)
    return shlex.quote(value)


def _slots(command: str) -> Iterator[_Slot]:
    opened: list[str] = []  # quotes and brackets, the innermost last
    murky = False
    place = 0
    while place < len(command):
        quote = opened[-1] if opened and opened[-1] != "(" else ""
        if found := _PLACEHOLDER.match(command, place):
            yield _Slot(found[1], place, found.end(), quote, murky)
            place = found.end()
        elif not quote and (comment := _COMMENT.match(command, place)):
            place = comment.end()
        elif quote != "'" and command[place] == "\\":
            place += 2
        else:
            murky = murky or _turns_murky(command, place, quote, opened)
            place += _step(command, place, quote, opened)


def _turns_murky(command: str, place: int, quote: str, opened: list[str]) -> bool:
    if quote == "'":
        return False
    if _MURKY.match(command, place):
        return True
    if quote:
        return False
    return bool(_MURKY_UNQUOTED.match(command, place) or (opened and _CASE.match(command, place)))


def _step(command: str, place: int, quote: str, opened: list[str]) -> int:
    """Opens or closes what starts here, and gives its length."""
    character = command[place]
    if quote != "'" and command.startswith("$(", place):  # inside it, quoting starts anew
        opened.append("(")
        return 2
    if quote:
        if character == quote:
            opened.pop()
    elif character in "'\"(":
        opened.append(character)
    elif character == ")" and opened:
        opened.pop()
    return 1
