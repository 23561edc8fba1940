"""The top of repro.py: its requests."""

from collections.abc import Collection, Iterator
from typing import Any

from loadgen.report.repro.asking import Asking
from loadgen.report.repro.calls import Call, Calls
from loadgen.report.repro.literals import INDENT, WIDTH, Code, assignment, laid_out, literal, text_part
from loadgen.report.repro.outline import Loop, NewWave, Step, as_written


def listing(calls: Calls, steps: list[Step], carried: Collection[str], schema: Any) -> str:
    """`carried`: the extras that go with each request, which is then more than its body. `schema` gets a name."""
    others = {"REFERENCE": calls.reference, "PROBE": calls.probe}
    named = {name: as_written(call) for name, call in others.items() if call}
    writer = _Writer(list(_calls_in(steps)), list(named.values()), carried, schema)
    lines = writer.definitions()
    lines += writer.waves(steps) if calls.in_waves else writer.requests(_unparted(steps))
    lines += [assignment(name, writer.request(call)) for name, call in named.items()]
    return "\n".join(lines)


def watched(calls: Calls) -> str:
    """The source of a list of the requests whose answers are judged."""
    case = [call for wave in calls.waves for call in wave]
    places = [place for place, call in enumerate(case) if "watch" in call.extras]
    every = "sum(WAVES, [])" if calls.in_waves else "REQUESTS"
    if len(places) == len(case):
        return every if calls.in_waves else "list(REQUESTS)"  # a copy, since some may be set aside
    if places and places[-1] - places[0] == len(places) - 1:
        return f"{every}[{places[0]}:{places[-1] + 1}]"
    head = f"[{every}[place] for place in "
    return f"{head}{laid_out(places, len('WATCHED = ' + head))}]"


class _Writer:
    def __init__(self, calls: list[Call], others: list[Call], carried: Collection[str], schema: Any) -> None:
        self._carried = carried
        self._schema = schema
        self._asking = Asking([self._named(call.body) for call in calls], [call.body for call in others])

    def definitions(self) -> list[str]:
        lines = self._asking.definitions()
        if self._schema is not None:  # `ask` or USUAL may hold it
            lines.insert(0, assignment("SCHEMA", self._schema) + "\n")
        return lines

    def request(self, call: Call) -> Any:
        body = self._asking.written(self._named(call.body))
        extras = {name: value for name, value in call.extras.items() if name in self._carried}
        return extras | {"body": body} if self._carried else body

    def requests(self, steps: list[Step]) -> list[str]:
        first, *rest = self._statements(steps, "REQUESTS", "")
        opening = ["REQUESTS = []", first] if first.startswith("for") else [first.replace("+=", "=", 1)]
        return [*opening, *rest]

    def waves(self, steps: list[Step]) -> list[str]:
        runs = _runs(steps)
        if any(isinstance(run, Loop) for _, run in runs):
            return ["WAVES = []", *self._statements(steps, "WAVES[-1]", "")]
        waves = [list(map(self.request, run)) for _, run in runs if isinstance(run, list)]
        return _list("WAVES = [", waves, "]", "")

    def _statements(self, steps: list[Step], target: str, indent: str) -> list[str]:
        lines = []
        for opens, run in _runs(steps):
            match run:
                case Loop(rounds, [Call() as call], []):
                    lines += _repeated(f"{target} += [", self.request(call), f"for _ in range({rounds})", indent)
                case Loop(rounds, inner, shared):
                    lines.append(f"{indent}for _ in range({rounds}):")
                    lines += [f"{indent}{INDENT}{text_part(opening)} = next(OPENINGS)" for opening in shared]
                    lines += self._statements(inner, target, indent + INDENT)
                case _:
                    head, tail = ("WAVES.append([", "])") if opens else (f"{target} += [", "]")
                    lines += _list(head, list(map(self.request, run)), tail, indent)
        return lines

    def _named(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._named, value))
        if not isinstance(value, dict):
            return value
        return {key: Code("SCHEMA") if self._is_schema(item) else self._named(item) for key, item in value.items()}

    def _is_schema(self, value: Any) -> bool:
        return bool(self._schema) and isinstance(value, dict) and literal(value) == literal(self._schema)


def _list(head: str, members: list[Any], tail: str, indent: str) -> list[str]:
    """Each member begins a line."""
    if len(members) < 2 and len(line := indent + head + "".join(map(literal, members)) + tail) <= WIDTH:
        return [line]
    inner = indent + INDENT
    return [indent + head, *(f"{inner}{laid_out(member, len(inner))}," for member in members), indent + tail]


def _repeated(head: str, member: Any, clause: str, indent: str) -> list[str]:
    if len(line := f"{indent}{head}{literal(member)} {clause}]") <= WIDTH:
        return [line]
    inner = indent + INDENT
    return [indent + head, inner + laid_out(member, len(inner)), inner + clause, f"{indent}]"]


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


def _unparted(steps: list[Step]) -> list[Step]:
    """For a script that sends all of them together, or each alone."""
    kept = [step for step in steps if not isinstance(step, NewWave)]
    return [Loop(step.rounds, _unparted(step.steps), step.shared) if isinstance(step, Loop) else step for step in kept]


def _calls_in(steps: list[Step]) -> Iterator[Call]:
    for step in steps:
        if isinstance(step, Loop):
            yield from _calls_in(step.steps)
        elif isinstance(step, Call):
            yield step
