"""`ask` and `USUAL` in repro.py: what requests share is stated once, so that each shows how it differs."""

import keyword
import re
from collections import Counter
from typing import Any

from loadgen.model.format import Json
from loadgen.protocols.bodies import PROMPTS
from loadgen.report.repro.literals import INDENT, Code, Group, assignment, labelled, laid_out, literal

_NAME = re.compile(r"[a-z][a-z0-9_]*")
_ROLES = ("user", "assistant")
_CONVERSATION = '[{"role": ["user", "assistant"][n % 2], "content": turn} for n, turn in enumerate(turns)]'


class Asking:
    def __init__(self, bodies: list[Json], others: list[Json]) -> None:
        """`bodies`: the case's, as often as they are written. `others` have no say in what is usual."""
        self._field = next((name for name in bodies[0] if name in PROMPTS), PROMPTS[0])
        own = [body for body in bodies if self._fits(body)]
        asked = own + [body for body in others if self._fits(body)]
        self._turns = {len(self._prompts(body)) for body in asked}
        self._always = _common([self._options(body) for body in asked], len(asked))
        rest = [_without(self._options(body), self._always) for body in own]
        usual = _common(rest, len(rest) // 2 + 1)
        self._usual = usual if sum(_holds(options, usual) for options in rest) > 1 else {}

    def definitions(self) -> list[str]:
        if not self._turns:
            return []
        prompt: Any = Code("prompt")
        lines = [f"def ask({'prompt=None' if 0 in self._turns else 'prompt'}, **fields):"]
        if max(self._turns) > 1:
            prompt = Code("messages")
            lines = ["def ask(*turns, **fields):", f"{INDENT}messages = {_CONVERSATION}"]
        elif self._field == "messages":
            prompt = [{"role": "user", "content": prompt}]
        body = Group("{", [*labelled(self._always | {self._field: prompt}), ("**", Code("fields"))], "}")
        lines += [f"{INDENT}return {laid_out(body, len(f'{INDENT}return '))}", ""]
        return [*lines, assignment("USUAL", self._usual)] if self._usual else lines

    def written(self, body: Json) -> Any:
        """A call of `ask`, or the body itself where `ask` could not make it."""
        if not self._fits(body):
            return body
        prompts = self._prompts(body)
        fields = _without(self._options(body), self._always)
        usual = [("**", Code("USUAL"))] if self._usual and _holds(fields, self._usual) else []
        if usual:
            fields = _without(fields, self._usual)
        if not prompts:
            fields[self._field] = body[self._field]
        named = [(f"{name}=", value) for name, value in fields.items()]
        return Group("ask(", [*(("", prompt) for prompt in prompts), *usual, *named], ")")

    def _fits(self, body: Json) -> bool:
        names = self._options(body)
        are_words = all(_NAME.fullmatch(name) and not keyword.iskeyword(name) for name in names)
        return self._field in body and are_words and "prompt" not in names

    def _options(self, body: Json) -> Json:
        return _without(body, {self._field: None})

    def _prompts(self, body: Json) -> list[Any]:
        """None for messages that are more than turns of the user and the assistant."""
        prompt = body[self._field]
        if self._field != "messages":
            return [prompt]
        if not isinstance(prompt, list) or not all(isinstance(message, dict) for message in prompt):
            return []
        turns = [message.get("content") for message in prompt]
        rebuilt = [{"role": _ROLES[place % 2], "content": turn} for place, turn in enumerate(turns)]
        return turns if literal(rebuilt) == literal(prompt) else []


def _common(every: list[Json], fewest: int) -> Json:
    """The fields that this many have alike. They are compared as source, since to Python True is 1."""
    counts = Counter((name, literal(value)) for fields in every for name, value in fields.items())
    return {name: value for fields in every for name, value in fields.items() if counts[name, literal(value)] >= fewest}


def _holds(fields: Json, some: Json) -> bool:
    return all(name in fields and literal(fields[name]) == literal(value) for name, value in some.items())


def _without(fields: Json, some: Json) -> Json:
    return {name: value for name, value in fields.items() if name not in some}
