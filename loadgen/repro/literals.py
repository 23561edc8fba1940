"""Values as Python source. Every string is escaped to ASCII, so none can break out."""

import math
import shlex
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from loadgen.report.exports import escaped, fenced
from loadgen.repro.calls import Filler, Opening, Text
from loadgen.workload.prompts import FILLER

# Values as Python source. Every string is escaped to ASCII, so none can break out.


WIDTH = 110
INDENT = "    "
_DEEPEST = 60  # the last column at which members line up behind their bracket


@dataclass(frozen=True)
class Code:
    """Source that loadgen wrote itself."""

    source: str


@dataclass(frozen=True)
class Group:
    """Members between brackets, each after its label."""

    opening: str
    members: list[tuple[str, Any]]
    closing: str


def quoted(text: str) -> str:
    return '"' + text.encode("unicode_escape").decode().replace('"', '\\"') + '"'


def assignment(name: str, value: Any) -> str:
    return f"{name} = {laid_out(value, len(name) + len(' = '))}"


def laid_out(value: Any, column: int, margin: int = 0) -> str:
    """As many members on a line as fit. A string is never broken: a long prompt would bury the script."""
    flat = literal(value)
    group = _group(value)
    if isinstance(value, Text) and column + len(flat) >= WIDTH:  # it always stands between brackets
        return f"\n{' ' * margin}+ ".join(map(text_part, value.parts)) or flat
    if column + len(flat) < WIDTH or not group or not group.members:
        return flat
    hangs = column > _DEEPEST
    inner = margin + len(INDENT) if hangs else column + len(group.opening)
    lines: list[str] = []
    for label, item in group.members:
        member = label + laid_out(item, inner + len(label), inner)
        if lines and "\n" not in lines[-1] + member and inner + len(f"{lines[-1]}, {member}}}),") <= WIDTH:
            lines[-1] += f", {member}"
        else:
            lines.append(member)
    next_line = "\n" + " " * inner
    return group.opening + (next_line if hangs else "") + f",{next_line}".join(lines) + group.closing


def literal(value: Any) -> str:
    if group := _group(value):
        return group.opening + ", ".join(label + literal(item) for label, item in group.members) + group.closing
    if isinstance(value, Code):
        return value.source
    if isinstance(value, Text):
        return " + ".join(map(text_part, value.parts)) or '""'
    if isinstance(value, str):
        return quoted(value)
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)


def text_part(part: str | Filler | Opening) -> str:
    if isinstance(part, Filler):
        return f"{quoted(FILLER)} * {part.words}"
    if isinstance(part, Opening):
        return f"shared_{part.shared}" if part.shared else "next(OPENINGS)"
    return quoted(part)


def labelled(fields: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(f"{quoted(name)}: ", item) for name, item in fields.items()]


def _group(value: Any) -> Group | None:
    if isinstance(value, dict):
        return Group("{", labelled(value), "}")
    if isinstance(value, list):
        return Group("[", [("", item) for item in value], "]")
    return value if isinstance(value, Group) else None


# The templates of a reproducer's files. Each escapes its own values, since none is HTML.


if TYPE_CHECKING:
    import jinja2


@cache
def template(name: str) -> "jinja2.Template":
    return _environment().get_template(name)


@cache
def _environment() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("loadgen.repro"),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"py": literal, "sh": shlex.quote, "md": escaped, "fenced": fenced}
    return environment
