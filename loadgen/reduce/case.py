"""A case is the requests of one trial, each with its body and its time."""

import json
import math
import re
from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import count, islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from loadgen.model.endpoint import Endpoint
from loadgen.model.failure import Incident, IncidentRequest
from loadgen.model.format import Json
from loadgen.model.request import CANARY, PLAIN, Request, has_waves, joined, waves_of
from loadgen.protocols import bodies
from loadgen.protocols.discovery import objects
from loadgen.protocols.protocol import Protocol
from loadgen.protocols.table import protocol_named
from loadgen.workload import prompts

# A case is the requests of one trial, each with its body and its time.


Case = tuple[Request, ...]
# Clocks are read a little apart, so a request this close to a failure was in flight at it.
_BEFORE_S = 0.005
_AFTER_S = 0.02


class Suspects(NamedTuple):
    """Where a search starts."""

    case: Case
    failed: Request | None = None  # the first to
    in_flight: Case = ()  # at that moment


def is_burst(case: Case) -> bool:
    if has_waves(case[1:]):
        return False
    return all(request.at == 0 and (request.ceiling or math.inf) >= len(case) for request in case)


def tidy(case: Iterable[Request]) -> Case:
    """Starts at zero, and keeps a ceiling only where it holds something back."""
    first, *later = waves_of(case)
    start = min(request.at for request in first)
    calls = joined([[replace(request, at=request.at - start) for request in first], *later])
    tidied = []
    for request in calls:
        holds_back = request.ceiling is not None and request.ceiling < len(calls)
        tidied.append(replace(request, at=round(request.at, 3), ceiling=request.ceiling if holds_back else None))
    return tuple(tidied)


def without(case: Case, places: range) -> Case:
    """The rest stay in their waves, even where the request that opened one is gone."""
    numbers = count()
    return tuple(joined([request for request in wave if next(numbers) not in places] for wave in waves_of(case)))


def together(case: Iterable[Request]) -> Case:
    """Each wave as a burst."""
    return tidy(replace(request, at=0.0) for request in case)


def repeated(case: Case, times: int) -> Case:
    """One copy after another, with never more in flight than one copy may have."""
    if has_waves(case):
        again = joined(waves_of(case) * times)
        return tidy(replace(request, index=index) for index, request in enumerate(again))
    span = max(request.at for request in case)
    copies = [(copy, request) for copy in range(times) for request in case]
    return tidy(
        replace(request, index=index, at=request.at + copy * span, ceiling=request.ceiling or len(case))
        for index, (copy, request) in enumerate(copies)
    )


def suspects_in(incident: Incident, case: Case) -> Suspects:
    pairs = list(zip(incident.requests, case, strict=True))
    failed = next((request for stored, request in pairs[::-1] if stored.role == "failed"), None)
    if has_waves(case):  # its times do not tell who overlapped, and its waves already hold it back
        wave = next((wave for wave in waves_of(case) if failed in wave), [])
        return Suspects(case, failed, tuple(wave))
    in_flight = tuple(request for stored, request in pairs if _was_open(stored, incident.failure.offset_s))
    if not incident.concurrency:  # an open loop: hold it to what it had in flight
        ceiling = max(len(in_flight), incident.failure.in_flight or 1)
        case = tidy(replace(request, ceiling=ceiling) for request in case)
    return Suspects(case, failed, in_flight)


def _was_open(request: IncidentRequest, moment_s: float | None) -> bool:
    if moment_s is None:
        return False
    end_s = request.offset_s + (request.latency_ms or math.inf) / 1000
    return request.offset_s - _BEFORE_S <= moment_s <= end_s + _AFTER_S


# Ways to make a request simpler. None makes a valid request invalid.


_SMALL_WORDS = 8
_SMALL_OUTPUT = 8  # fewer, and requests may not overlap
_AFTER_HANG_UP = 48  # tokens: the answer must still be going when the server notices
_LONGEST_WORD = 20  # text with fewer spaces than this is in a script that has none
_FILLER_TURN = -1  # no real request has it, so no filler opens like one
# These make a request well-formed or its length exact, so they stay.
_STRUCTURAL = re.compile(r"model|truncate|shift|stream(ing|_options)?|return_.*|.*exclude_input.*|.*ignore_eos")
# Servers refuse each of these without the option that it refines.
_REFINES = {"top_logprobs": "logprobs", "tool_choice": "tools", "parallel_tool_calls": "tools"}


class Editor:
    """A canary's answer is known only for the request as it is, so no edit touches one."""

    def __init__(self, endpoint: Endpoint, seed: int, keep: Collection[str] = ()) -> None:
        """`keep`: options that stay, whether the failure needs them or not."""
        self.calibration = endpoint.calibration
        self.small_input = prompts.tokens_for(_SMALL_WORDS, endpoint.calibration)
        self._model = endpoint.dialect.model
        self._protocol = protocol_named(endpoint.dialect.api)
        self._seed = seed
        required = [name for name, needed in endpoint.dialect.inputs.items() if needed]
        self._fixed = {*bodies.LIMITS, *bodies.MINIMUMS, *required, *keep}

    def small_output(self, request: Request) -> int:
        if request.hang_up_tokens is None:
            return _SMALL_OUTPUT
        return request.hang_up_tokens + _AFTER_HANG_UP

    def options(self, request: Request) -> Json:
        """The parameters that it could do without."""
        found = bodies.options(_fields(request))
        return {name: found[name] for name in found if name not in self._fixed and not _STRUCTURAL.fullmatch(name)}

    def adapter(self, request: Request) -> str | None:
        """The model that it names, if that is not the one under test."""
        named = _fields(request).get("model")
        return None if named in (self._model, None) else str(named)

    def messages(self, request: Request) -> int:
        protocol = self._protocol_of(request)
        return len(objects(_fields(request).get(protocol.prompt_field))) if protocol.has_roles else 0

    def _protocol_of(self, request: Request) -> Protocol:
        return protocol_named(request.api) if request.api else self._protocol

    def without(self, request: Request, names: Collection[str]) -> Request:
        if request.kind == CANARY:
            return request
        if "model" in names and self.adapter(request):
            request = _with_fields(request, _fields(request) | {"model": self._model})
        dropped = self.options(request).keys() & names
        if not dropped:
            return request
        dropped |= {name for name, refined in _REFINES.items() if refined in dropped}
        return _with_options(request, lambda place: {name: place[name] for name in place if name not in dropped})

    def on_usual_route(self, request: Request) -> Request:
        """In the run's own protocol. Only bare filler means the same in both."""
        if request.api is None or request.kind != PLAIN or self.options(request):
            return request
        fields = {name: value for name, value in _fields(request).items() if name not in bodies.PROMPTS}
        if not fields.keys().isdisjoint(self._protocol.limit_fields[:-1]):  # not every protocol takes those
            return request
        moved = _with_fields(replace(request, api=None), fields | {self._protocol.prompt_field: ""})
        return self.plain(moved, request.input_tokens, request.index)

    def plain(self, request: Request, tokens: int, index: int) -> Request:
        """That length in filler, which is short to write down and gives away nobody's text."""
        protocol = self._protocol_of(request)
        if request.kind == CANARY or not protocol.prompt_field:
            return request
        words = prompts.words_for(tokens, self.calibration)
        opening = prompts.marker(self._seed, index, _FILLER_TURN)[:words]
        text = " ".join(opening) + prompts.FILLER * (words - len(opening))
        fields = _fields(request)
        if protocol.prompt_field in fields:
            fields[protocol.prompt_field] = protocol.prompt(text)
        else:
            fields[protocol.other_prompt_field] = text
        tokens = prompts.tokens_for(words, self.calibration)
        own_fields = request.own_fields or request.has_own_prompt
        filled = _with_fields(request, fields)
        return replace(filled, index=index, kind=PLAIN, own_text=False, own_fields=own_fields, input_tokens=tokens)

    def with_input(self, request: Request, tokens: int) -> Request:
        """Filler can have any length. A user's text can only be cut."""
        if request.kind == PLAIN and tokens != request.input_tokens:
            return self.plain(request, tokens, request.index)
        if tokens >= request.input_tokens or request.kind == CANARY:
            return request
        overhead = min(self.calibration.overhead, tokens - 1)
        share = (tokens - overhead) / (request.input_tokens - overhead)
        fields = _fields(request)
        fields |= {name: _cut(fields[name], share) for name in bodies.PROMPTS if name in fields}
        return replace(_with_fields(request, fields), input_tokens=tokens)

    def with_output(self, request: Request, tokens: int) -> Request:
        old = request.output_tokens
        if old is None or tokens == old or request.kind == CANARY:
            return request
        return replace(_with_options(request, lambda place: _limited(place, old, tokens)), output_tokens=tokens)

    def capped_input(self, request: Request, tokens: int) -> Request:
        return self.with_input(request, min(tokens, request.input_tokens))

    def capped_output(self, request: Request, tokens: int) -> Request:
        return self.with_output(request, min(tokens, request.answer_tokens))

    def small_prompt(self, request: Request) -> Request:
        return self.capped_input(request, self.small_input)

    def small_answer(self, request: Request) -> Request:
        return self.capped_output(request, self.small_output(request))

    def small(self, request: Request) -> Request:
        return self.small_answer(self.small_prompt(request))


def shape(request: Request) -> Hashable:
    """What tells requests apart. Fillers of one length are interchangeable."""
    content: Hashable = hash(request.body)
    if request.kind == PLAIN:
        content = json.dumps(bodies.options(_fields(request)), sort_keys=True)
    hang_up = request.hang_up_tokens, request.hang_up_s
    timing = request.at, request.ceiling, request.waits
    return timing, request.api, request.input_tokens, request.stream, hang_up, request.read_pause_s, content


def _fields(request: Request) -> Json:
    fields: Json = json.loads(request.body or b"{}")
    return fields


def _with_fields(request: Request, fields: Json) -> Request:
    """Text stays escaped or raw as it was, since a server may choke on either."""
    body = json.dumps(fields, separators=(",", ":"), ensure_ascii=(request.body or b"").isascii())
    return replace(request, body=body.encode(errors="backslashreplace"))


def _with_options(request: Request, edit: Callable[[Json], Json]) -> Request:
    return _with_fields(request, bodies.edit_options(_fields(request), edit))


def _limited(place: Json, old: int, new: int) -> Json:
    """A minimum that forced the old length forces the new one. Any other only has to fit under it."""
    edited = dict(place)
    for name, value in place.items():
        if name in bodies.LIMITS:
            edited[name] = new
        elif name in bodies.MINIMUMS and type(value) is int:
            edited[name] = new if value == old else min(value, new)
    return edited


def _cut(value: Any, share: float) -> Any:
    """Keep the start of every text, so that a shared prefix stays shared."""
    if isinstance(value, dict):
        return value | {key: _cut(value[key], share) for key in ("content", "text") if key in value}
    if isinstance(value, str):
        return _cut_text(value, share)
    if not isinstance(value, list):
        return value
    if value and isinstance(value[0], int):  # token ids
        return value[: _part(len(value), share)]
    return [_cut(item, share) for item in value]


def _cut_text(text: str, share: float) -> str:
    words = len(text.split())
    if not words or words * _LONGEST_WORD < len(text):
        return text[: _part(len(text), share)]
    *_, last = islice(re.finditer(r"\S+", text), _part(words, share))
    return text[: last.end()]


def _part(whole: int, share: float) -> int:
    return max(1, round(whole * share))
