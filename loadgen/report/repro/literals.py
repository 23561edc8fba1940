"""Requests as Python source. Every string is escaped to ASCII, so none can break out."""

import math
from typing import Any

from loadgen.report.repro.calls import Call
from loadgen.report.repro.outline import Filler, Loop, NewWave, Opening, Step, Text
from loadgen.workload.prompts import FILLER

WIDTH = 110
_INDENT = "    "


def quoted(text: str) -> str:
    return '"' + text.encode("unicode_escape").decode().replace('"', '\\"') + '"'


def assignment(name: str, call: Call, wrapped: bool) -> str:
    return f"{name} = {_laid_out(_value(call, wrapped), len(name) + len(' = '))}"


def listing(steps: list[Step], in_waves: bool, wrapped: bool) -> str:
    """The statements that build REQUESTS, or WAVES. `wrapped`: a request is more than its body."""
    if in_waves:
        return "\n".join(["WAVES = []", *_statements(steps, "WAVES[-1]", wrapped, "")])
    match steps:
        case [NewWave(), Loop(rounds, [Call() as call], [])]:
            request = _laid_out(_value(call, wrapped), len(_INDENT))
            return f"REQUESTS = [\n{_INDENT}{request}\n{_INDENT}for _ in range({rounds})\n]"
    first, *rest = _statements(steps[1:], "REQUESTS", wrapped, "")
    opening = ["REQUESTS = []", first] if first.startswith("for") else [first.replace("+=", "=", 1)]
    return "\n".join([*opening, *rest])


def _statements(steps: list[Step], target: str, wrapped: bool, indent: str) -> list[str]:
    lines = []
    for opens, group in _runs(steps):
        if isinstance(group, Loop):
            lines.append(f"{indent}for _ in range({group.rounds}):")
            lines += [f"{indent}{_INDENT}{_part(opening)} = next(OPENINGS)" for opening in group.shared]
            lines += _statements(group.steps, target, wrapped, indent + _INDENT)
            continue
        head, tail = ("WAVES.append([", "])") if opens else (f"{target} += [", "]")
        if not group:
            lines.append(indent + head + tail)
            continue
        inner = indent + _INDENT
        members = [f"{inner}{_laid_out(_value(call, wrapped), len(inner))}," for call in group]
        lines += [indent + head, *members, indent + tail]
    return lines


def _runs(steps: list[Step]) -> list[tuple[bool, Loop | list[Call]]]:
    """Each loop, and each run of requests with whether it opens a wave."""
    runs: list[tuple[bool, Loop | list[Call]]] = []
    for step in steps:
        if isinstance(step, NewWave):
            runs.append((True, []))
        elif isinstance(step, Loop):
            runs.append((False, step))
        elif runs and isinstance(last := runs[-1][1], list):
            last.append(step)
        else:
            runs.append((False, [step]))
    return runs


def _value(call: Call, wrapped: bool) -> dict[str, Any]:
    return call.extras | {"body": call.body} if wrapped else call.body


def _laid_out(value: Any, column: int) -> str:
    """As many members on a line as fit."""
    flat = literal(value)
    if column + len(flat) < WIDTH or not isinstance(value, dict | list) or not value:
        return flat
    inner = column + 1
    labelled = [(f"{quoted(key)}: ", value[key]) for key in value] if isinstance(value, dict) else None
    lines: list[str] = []
    for label, item in labelled or [("", item) for item in value]:
        member = label + _laid_out(item, inner + len(label))
        if lines and "\n" not in lines[-1] + member and inner + len(f"{lines[-1]}, {member}}},") <= WIDTH:
            lines[-1] += f", {member}"
        else:
            lines.append(member)
    return flat[0] + f",\n{' ' * inner}".join(lines) + flat[-1]


def literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{quoted(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(literal, value)) + "]"
    if isinstance(value, Text):
        return " + ".join(map(_part, value.parts)) or '""'
    if isinstance(value, str):
        return quoted(value)
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)


def _part(part: str | Filler | Opening) -> str:
    if isinstance(part, Filler):
        return f"{quoted(FILLER)} * {part.words}"
    if isinstance(part, Opening):
        return f"shared_{part.shared}" if part.shared else "next(OPENINGS)"
    return quoted(part)
