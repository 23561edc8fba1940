"""Ways to make a request simpler. None makes a valid request invalid."""

import json
import re
from collections.abc import Callable
from itertools import islice
from typing import Any

from msgspec.structs import replace

from loadgen.model import Calibration, Dialect, Json, Request
from loadgen.protocols import bodies
from loadgen.workload import prompts

PLAIN = "plain"  # the kind of a request whose text has been replaced by filler
FILLER = " the"
_SMALL_WORDS = 8
_SMALL_OUTPUT = 8  # fewer, and requests may not overlap
# These make a request well-formed or its length exact, so they stay.
_STRUCTURAL = re.compile(r"model|stream(ing|_options)?|return_.*|.*exclude_input.*|.*ignore_eos")


class Editor:
    def __init__(self, dialect: Dialect, calibration: Calibration, seed: int) -> None:
        self.dialect, self.calibration, self._seed = dialect, calibration, seed
        self.small_input = prompts.tokens_for(_SMALL_WORDS, calibration)

    def small_output(self, request: Request) -> int:
        """A hang-up needs an answer that is still going when the server notices it."""
        return _SMALL_OUTPUT if request.hang_up_tokens is None else request.hang_up_tokens + 48

    def options(self, request: Request) -> Json:
        """The parameters that it could do without."""
        fixed = {*bodies.LIMITS, *bodies.MINIMUMS, *(name for name, needed in self.dialect.inputs.items() if needed)}
        found = bodies.options(_fields(request))
        return {name: value for name, value in found.items() if name not in fixed and not _STRUCTURAL.fullmatch(name)}

    def model(self, request: Request) -> str | None:
        """The model that it names, if that is not the one under test: a LoRA adapter."""
        named = _fields(request).get("model")
        return None if named == self.dialect.model or named is None else str(named)

    def messages(self, request: Request) -> int:
        return len(_fields(request).get("messages") or ())

    def without(self, request: Request, names: set[str]) -> Request:
        if "model" in names and self.model(request):
            request = _edited(request, lambda body: body | {"model": self.dialect.model})
        if not (names := names & self.options(request).keys()):
            return request
        return _edited(
            request, lambda body: bodies.edit_options(body, lambda f: {k: f[k] for k in f if k not in names})
        )

    def plain(self, request: Request, tokens: int | None = None, place: int | None = None) -> Request:
        """The same length in filler, which is short to write down and gives away nobody's text."""
        words = prompts.words_for(request.input_tokens if tokens is None else tokens, self.calibration)
        index = request.index if place is None else place
        opening = prompts.marker(self._seed, index, turn=-1)[:words]
        text = " ".join(opening) + FILLER * (words - len(opening))
        texts = {"messages": [{"role": "user", "content": text}], "prompt": text, "text_input": text}
        request = _edited(request, lambda body: body | {key: texts[key] for key in texts if key in body})
        tokens = prompts.tokens_for(words, self.calibration)
        return replace(request, index=index, kind=PLAIN, own_text=False, input_tokens=tokens)

    def with_input(self, request: Request, tokens: int) -> Request:
        if request.kind == PLAIN:
            return request if tokens == request.input_tokens else self.plain(request, tokens)
        if tokens >= request.input_tokens:
            return request
        overhead = min(self.calibration.overhead, tokens - 1)
        share = (tokens - overhead) / (request.input_tokens - overhead)
        keys = ("messages", "prompt", "text_input")
        request = _edited(request, lambda body: body | {key: _cut(body[key], share) for key in keys if key in body})
        return replace(request, input_tokens=tokens)

    def with_output(self, request: Request, tokens: int) -> Request:
        old = request.output_tokens
        if old is None or tokens == old:
            return request

        def limit(fields: Json) -> Json:
            least = {name: fields[name] for name in bodies.MINIMUMS if type(fields.get(name)) is int}
            return (
                fields
                | {name: tokens for name in bodies.LIMITS if name in fields}
                | {name: tokens if value == old else min(value, tokens) for name, value in least.items()}
            )

        return replace(_edited(request, lambda body: bodies.edit_options(body, limit)), output_tokens=tokens)

    def small(self, request: Request, prompt: bool = True, answer: bool = True) -> Request:
        if prompt:
            request = self.with_input(request, min(request.input_tokens, self.small_input))
        if answer:
            request = self.with_output(request, min(request.output_tokens or 0, self.small_output(request)))
        return request

    def shape(self, request: Request) -> tuple[Any, ...]:
        """What tells requests apart. Fillers of one length are interchangeable."""
        text = (
            json.dumps(bodies.options(_fields(request)), sort_keys=True)
            if request.kind == PLAIN
            else hash(request.body)
        )
        hang_up = request.hang_up_tokens, request.hang_up_s
        return request.at, request.ceiling, request.input_tokens, request.stream, hang_up, text


def _fields(request: Request) -> Json:
    fields: Json = json.loads(request.body or b"{}")
    return fields


def _edited(request: Request, edit: Callable[[Json], Json]) -> Request:
    return replace(request, body=json.dumps(edit(_fields(request)), separators=(",", ":")).encode())


def _cut(value: Any, share: float) -> Any:
    """Keep the start of every text, so that a shared prefix stays shared."""
    if isinstance(value, dict):
        return value | {key: _cut(value[key], share) for key in ("content", "text") if key in value}
    if isinstance(value, list):
        if value and isinstance(value[0], int):
            return value[: max(1, round(len(value) * share))]
        return [_cut(item, share) for item in value]
    if not isinstance(value, str):
        return value
    words = len(value.split())
    if words * 20 < len(value) or not words:  # a script without spaces
        return value[: max(1, round(len(value) * share))]
    *_, last = islice(re.finditer(r"\S+", value), max(1, round(words * share)))
    return value[: last.end()]
