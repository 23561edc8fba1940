"""Puts a sweep's values into the `{NAME}` placeholders of a shell command, so that the shell reads each as text."""

import re
import shlex
import subprocess
from collections.abc import Collection, Mapping
from functools import cache

from loadgen.errors import UsageError

NAME = r"[A-Za-z_][\w.-]*"
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({NAME})\}}")  # `${x}` belongs to the shell
_NEEDS_NO_QUOTES = re.compile(r"[\w@%+=:,./-]+", re.ASCII)
_ENDS_IN_VARIABLE = re.compile(r"\$\w+$")
# Each of these has its own rules for quotes, which differ between shells: `…`, $((…)), ${A:-…}, <<EOF and $'…'.
_UNSAFE_SYNTAX = re.compile(r"`|\$\(\(|\$\{(?!\w+\})|<<|\$'")


def names_in_command(command: str) -> list[str]:
    """Return the name of everything that looks like a placeholder, whether or not the grid has it."""
    return list(dict.fromkeys(found[1] for found in _PLACEHOLDER.finditer(command) if _is_placeholder(found)))


def fill(command: str, values: Mapping[str, str]) -> str:
    """Return the command with each value quoted to suit its place. Other braces stay as they are."""

    def replacement(found: re.Match[str]) -> str:
        name = found[1]
        if name not in values or not _is_placeholder(found):
            return found[0]
        before, after = command[: found.start()], command[found.end() :]
        # In `$DIR{size}`, empty quotes keep the value from becoming part of the variable's name.
        separator = '""' if _ENDS_IN_VARIABLE.search(before) and _open_quote(before, after) != "'" else ""
        return separator + _quoted(name, values[name], before, after)

    return _PLACEHOLDER.sub(replacement, command)


def stand_ins(command: str, names: Collection[str]) -> dict[str, str]:
    """Return a number for each name that is nowhere in the command. A number is never hidden as a secret."""
    numbers = (str(number) for number in range(73_190_000, 73_199_999) if str(number) not in command)
    return dict(zip(names, numbers, strict=False))


def _is_placeholder(found: re.Match[str]) -> bool:
    """Return False for an escaped brace, and inside a comment, where the shell accepts any text."""
    before, after = found.string[: found.start()], found.string[found.end() :]
    if (len(before) - len(before.rstrip("\\"))) % 2 and _open_quote(before, after) != "'":
        return False
    may_be_comment = "#" in before.rpartition("\n")[2] and not _UNSAFE_SYNTAX.search(before)
    return not (may_be_comment and _is_valid(f"{before}&&&'&&&'\"&&&\"{after}"))


def _quoted(name: str, value: str, before: str, after: str) -> str:
    if _NEEDS_NO_QUOTES.fullmatch(value):
        return value
    quote = None if _UNSAFE_SYNTAX.search(before) else _open_quote(before, after)
    if quote is None:
        raise UsageError(
            f"A value of {{{name}}} needs quoting, which cannot be done safely at that place in the command.",
            f'Check the command\'s quotes. Or begin it with `VALUE={{{name}}};` and write "$VALUE" at that place.',
        )
    if quote == "'":
        return value.replace("'", r"'\''")
    if quote == '"':
        return re.sub(r'[\\"$`]', r"\\\g<0>", value)
    return shlex.quote(value)


def _open_quote(before: str, after: str) -> str | None:
    """Return the quote that is open between the two texts, "" if there is none, or None if that is unclear.

    The shell that will run the command is asked, because shlex does not know that quoting starts anew inside
    `"$(…)"`. `&&&` is a syntax error unless it is quoted. So of `&&&`, `'&&&'` and `"&&&"`, exactly one breaks the
    command: the one whose quotes close the open quote, or the bare one if no quote is open.
    """
    breaking = [quote for quote in ("", "'", '"') if not _is_valid(f"{before}{quote}&&&{quote}{after}")]
    return breaking[0] if len(breaking) == 1 else None


@cache
def _is_valid(command: str) -> bool:
    """Return True if the shell can parse the command. With -n it runs nothing."""
    parsed = subprocess.run(["/bin/sh", "-n"], input=command.encode(errors="replace"), capture_output=True)
    return parsed.returncode == 0
