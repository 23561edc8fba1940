"""A case's requests as a script sends them: each a body, and what else the script must know of it."""

import json
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from loadgen.checks.answers import schema_wanted
from loadgen.model.endpoint import Dialect, Job
from loadgen.model.format import Json
from loadgen.model.request import CANARY, PLAIN, Request
from loadgen.protocols.bodies import (
    PROMPTS,
    choices_wanted,
    encode,
    greedy,
    hang_up_delay,
    options,
    options_in,
    route_of,
    wishes_of,
)
from loadgen.protocols.table import protocol_named
from loadgen.repro.case import Reproducer
from loadgen.store.folder import scrubbed
from loadgen.text import estimate_tokens
from loadgen.workload.prompts import CONTROL_ASK, FILLER, MIN_WORDS

# A case's requests as a script sends them: each a body, and what else the script must know of it.


FACTS = ("forced", "stops", "choices", "schema", "limit", "prompt_tokens")  # the extras that a check needs
_REFERENCE = "Go on counting: 311, 312, 313, 314,"
_REFERENCE_TOKENS = 16
_SHOWN_BY_ANY_REQUEST = ("empty", "garbage", "usage")
_STOP_FIELDS = ("stop", "stop_words", "sampling_param_stop")
# As the check of usage has them.
_PROMPT_FACTOR = 1.25
_GUESSED_FACTOR = 3.0
_TEMPLATE_TOKENS = 16
_WATCHED_ALIKE = 8  # neighbours of the witness, each of which costs a request alone


class Call(NamedTuple):
    body: Json
    extras: Json  # its time, its hang-up, its route where that is not the usual one, and what its check needs
    plain: bool = False  # its opening words may be any others


class Calls(NamedTuple):
    route: str  # the usual one
    waves: list[list[Call]]
    probe: Call
    reference: Call | None  # it is fine on a sound server, for a failure that spoils every answer

    @property
    def every(self) -> list[Call]:
        others = [self.probe, self.reference] if self.reference else [self.probe]
        return [call for wave in self.waves for call in wave] + others

    @property
    def crowded(self) -> bool:
        return any(wave[1:] for wave in self.waves)

    @property
    def in_waves(self) -> bool:
        """Neither all together nor each alone."""
        return self.crowded and len(self.waves) > 1

    @property
    def extras(self) -> set[str]:
        return {name for call in self.every for name in call.extras}


def calls_of(job: Job, reproducer: Reproducer) -> Calls:
    flaw = reproducer.sought.flaw
    usual = route_of(reproducer.case[0], job.dialect)
    watched = _watched(reproducer, job.dialect)
    waves = []
    place = 0
    for wave in reproducer.waves:
        calls = []
        for request in wave:
            call = _call(request, job, usual, flaw)
            if place in watched:  # a habit belongs to a prompt, so this one keeps its very words
                call = Call(call.body, call.extras | {"watch": True})
            calls.append(call._replace(plain=call.plain and flaw != "crosstalk"))
            place += 1
        waves.append(calls)
    probe = _call(_probe(job, reproducer.probe), job, usual, None)
    reference = None
    if flaw in _SHOWN_BY_ANY_REQUEST and reproducer.failure.lasting and not reproducer.trusts_witness:
        reference = _call(_reference(job, reproducer.probe), job, usual, flaw)
    return Calls(usual, waves, probe, reference)


def _watched(reproducer: Reproducer, dialect: Dialect) -> set[int]:
    """The places of the requests whose answers are judged, where a habit could explain a wrong one."""
    case = reproducer.case
    if not reproducer.sought.compares:
        return set()
    if reproducer.witness is None:
        heard = [place for place, request in enumerate(case) if not _hangs_up(request)]
        return {place for place in heard if _can_show(case[place], reproducer.sought.check, dialect)}
    if reproducer.trusts_witness:
        return {reproducer.witness}
    # Which of several alike goes wrong is luck.
    start = 0
    for wave in reproducer.waves:
        if reproducer.witness < start + len(wave):
            break
        start += len(wave)
    wanted = _likeness(case[reproducer.witness])
    alike = [place for place, request in enumerate(wave, start) if _likeness(request) == wanted]
    return {reproducer.witness, *alike[-_WATCHED_ALIKE:]}


def _can_show(request: Request, check: str | None, dialect: Dialect) -> bool:
    asked = wishes_of(request, dialect)
    match check:
        case "drift":
            return request.kind == CANARY
        case "logprobs":
            return asked.get("logprobs") is not None and asked["logprobs"] is not False
        case "schema":
            return not asked.get("stop") and (schema_wanted(asked) is not None or bool(asked.get("tools")))
    return True


def _hangs_up(request: Request) -> bool:
    return request.hang_up_tokens is not None or request.hang_up_s is not None


def _likeness(request: Request) -> Hashable:
    return request.kind, request.input_tokens, _hangs_up(request), json.dumps(options_in(request.body))


def _probe(job: Job, probe: Request) -> Request:
    """loadgen's own in fewer words, so it carries whatever the model cannot do without."""
    request = replace(probe, messages=[{"role": "user", "content": CONTROL_ASK}])
    return encode(request, replace(job.dialect, usage_option=False))


def _reference(job: Job, probe: Request) -> Request:
    messages = [{"role": "user", "content": _REFERENCE}]
    tokens = estimate_tokens(_REFERENCE) + job.calibration.overhead
    request = replace(probe, messages=messages, input_tokens=tokens, output_tokens=_REFERENCE_TOKENS, own_text=True)
    return greedy(encode(request, job.dialect), job.dialect)


def _call(request: Request, job: Job, usual_route: str, flaw: str | None) -> Call:
    fields = json.loads(scrubbed(request.body or b"{}", job.target.secrets))
    body = dict(sorted(fields.items(), key=lambda field: field[0] in PROMPTS))  # the long part comes last
    extras: Json = {}
    if (route := route_of(request, job.dialect)) != usual_route:
        extras["route"] = route
    if request.at:
        extras["at"] = request.at
    if (delay := hang_up_delay(request, job.calibration)) is not None:
        extras["hang_up_s"] = delay
    elif request.hang_up_tokens:
        extras["hang_up_tokens"] = request.hang_up_tokens
    if request.read_pause_s:
        extras["pause_s"] = request.read_pause_s
    wishes = protocol_named(request.api or job.dialect.api).in_chat_terms(options(body))
    return Call(body, extras | _for_check(request, wishes, job, flaw), request.kind == PLAIN)


def _for_check(request: Request, fields: Json, job: Job, flaw: str | None) -> Json:
    """What the script must know to judge this request's answer. `fields` are its options, with no secret."""
    if flaw == "short":
        return {"forced": request.answer_tokens if request.forced and job.calibration.honours_length else 0}
    if flaw == "choices":
        return {"choices": choices_wanted(request.body)}
    if flaw == "schema":
        return {"schema": _parsed(schema_wanted(fields))}
    if flaw == "stop":
        asked: object = next(filter(None, map(fields.get, _STOP_FIELDS)), [])
        stops = asked if isinstance(asked, list) else [asked]
        return {"stops": [stop for stop in stops if stop and isinstance(stop, str)]}
    if flaw == "usage":
        return {"limit": request.output_tokens, "prompt_tokens": _believable_counts(request)}
    return {}


def _parsed(schema: Any) -> Any:
    """It may be given as a string. One that cannot be read asks only for JSON."""
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except ValueError:
        return {}


def _believable_counts(request: Request) -> list[int | None]:
    """Of its prompt. One whose length is a guess may hold images or tools, so it has no most."""
    if request.has_own_prompt or request.estimated or request.api or request.turn:
        return [max(1, math.ceil(request.input_tokens / _GUESSED_FACTOR) - _TEMPLATE_TOKENS), None]
    fewest = math.ceil(request.input_tokens / _PROMPT_FACTOR) - _TEMPLATE_TOKENS
    return [max(1, fewest), int(request.input_tokens * _PROMPT_FACTOR) + _TEMPLATE_TOKENS]


# A case in few words: filler as a count, and requests that come again as a loop.


_TEXT_KEYS = (*PROMPTS, "content", "text")
_SHORTEST_RUN = 3  # fewer are shorter written out, and may be among an opening's words
_RUN = re.compile(rf"((?:{FILLER}\b){{{_SHORTEST_RUN},}})")
_START = re.compile(rf" ?((?:[a-z]+ ){{{MIN_WORDS - 1}}}[a-z]+)")
_OPENING = re.compile(rf" ?[a-z]+(?: [a-z]+){{{MIN_WORDS - 1},9}}")  # it only keeps prompts apart
_FEWEST_ROUNDS = 3
_LONGEST_ROUND = 256  # steps


@dataclass(frozen=True)
class Filler:
    words: int


@dataclass(frozen=True)
class Opening:
    """Words that a script makes up, `MIN_WORDS` of them."""

    shared: int | None = None  # its number, where several prompts of one round have the same


@dataclass(frozen=True)
class Text:
    parts: tuple[str | Filler | Opening, ...]


@dataclass(frozen=True)
class NewWave:
    """All earlier requests end first."""


@dataclass(frozen=True)
class Loop:
    rounds: int
    steps: list["Step"]
    shared: list[Opening]  # made anew in each round


Step = NewWave | Call | Loop  # every string in such a call's body is a `Text`
_Item = NewWave | Call


def outline(waves: list[list[Call]], own_words: bool = False) -> list[Step]:
    """`own_words`: with no loop, and so no opening that is made up."""
    items: list[_Item] = []
    for wave in waves:
        items += [NewWave(), *wave]
    if own_words:
        return [as_written(item) if isinstance(item, Call) else item for item in items]
    return _Outliner(items).steps(0, len(items), None)


def as_written(call: Call) -> Call:
    """With its own opening words."""
    return _abridged(call, {})


def loops_in(steps: list[Step]) -> Iterator[Loop]:
    for step in steps:
        if isinstance(step, Loop):
            yield step
            yield from loops_in(step.steps)


class _Outliner:
    """Prompts that share their opening in the case must share one in the script, and no others may."""

    def __init__(self, items: list[_Item]) -> None:
        self._items = items
        calls = [item for item in items if isinstance(item, Call)]
        self._uses = Counter(key for call in calls for key, _ in _starts(call))
        kept = {key for call in calls for key, is_opening in _starts(call) if not (call.plain and is_opening)}
        self._keys = [[key for key, _ in _starts(item) if key not in kept] for item in items]
        forms: dict[str, int] = {}
        self._forms = [
            forms.setdefault(repr(_abridged(item, dict.fromkeys(keys, Opening()))), len(forms))
            if isinstance(item, Call)
            else -1
            for item, keys in zip(items, self._keys, strict=True)
        ]

    def steps(self, start: int, end: int, made: dict[str, Opening] | None) -> list[Step]:
        """`made`: the openings that the loops round these items make up. None outside a loop."""
        steps: list[Step] = []
        while start < end:
            length, rounds = self._longest_loop(start, end)
            if rounds >= _FEWEST_ROUNDS:
                steps.append(self._loop(start, length, rounds, made or {}))
                start += length * rounds
                continue
            item = self._items[start]
            steps.append(_abridged(item, made or {}) if isinstance(item, Call) else item)
            start += 1
        return steps

    def _loop(self, start: int, length: int, rounds: int, outer: dict[str, Opening]) -> Loop:
        made = dict(outer)
        shared = []
        inner = self._within_inner_loops(start, start + length)
        for key in self._local(start, start + length):
            if self._uses[key] == 1:
                made[key] = Opening()
            elif key not in inner:
                made[key] = Opening(shared=1 + sum(opening.shared is not None for opening in made.values()))
                shared.append(made[key])
        return Loop(rounds, self.steps(start, start + length, made), shared)

    def _within_inner_loops(self, start: int, end: int) -> set[str]:
        """The openings that a loop among these items will make for itself."""
        keys: set[str] = set()
        while start < end:
            length, rounds = self._longest_loop(start, end)
            if rounds < _FEWEST_ROUNDS:
                start += 1
                continue
            for _ in range(rounds):
                keys.update(self._local(start, start + length))
                start += length
        return keys

    def _longest_loop(self, start: int, end: int) -> tuple[int, int]:
        """Its length and its rounds."""
        best = (1, 1)
        forms = self._forms
        for length in range(1, min(_LONGEST_ROUND, (end - start) // _FEWEST_ROUNDS) + 1):
            if forms[start] != forms[start + length] or (best[1] > 1 and start + best[0] * best[1] == end):
                continue
            if forms[start : start + length] != forms[start + length : start + 2 * length]:
                continue
            first = self._round(start, start + length)
            reached = start + length
            while reached + length <= end and self._round(reached, reached + length) == first:
                reached += length
            rounds = (reached - start) // length
            if rounds >= _FEWEST_ROUNDS and length * rounds > best[0] * best[1]:
                best = (length, rounds)
        return best

    def _round(self, start: int, end: int) -> Hashable:
        """Equal for two stretches that differ only in openings of their own."""
        numbers = {key: number for number, key in enumerate(self._local(start, end))}
        openings = tuple(numbers.get(key, key) for keys in self._keys[start:end] for key in keys)
        return tuple(self._forms[start:end]), openings

    def _local(self, start: int, end: int) -> list[str]:
        """The openings that no request outside this stretch has."""
        uses = Counter(key for keys in self._keys[start:end] for key in keys)
        return [key for key, count in uses.items() if count == self._uses[key]]


def _starts(item: _Item) -> Iterator[tuple[str, bool]]:
    """The first words of each stretch of its prompt between fillers, and whether the stretch is a mere opening."""
    for text in _prompts(item.body, False) if isinstance(item, Call) else ():
        for piece in _RUN.split(text)[::2]:
            if found := _START.match(piece):
                yield found[1], bool(_OPENING.fullmatch(piece))


def _prompts(value: Any, is_prompt: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _prompts(item, key in _TEXT_KEYS)
    elif isinstance(value, list):
        for item in value:
            yield from _prompts(item, is_prompt)
    elif isinstance(value, str) and is_prompt:
        yield value


def _abridged(call: Call, made: dict[str, Opening]) -> Call:
    return call._replace(body=_with_texts(call.body, made, False))


def _with_texts(value: Any, made: dict[str, Opening], is_prompt: bool) -> Any:
    if isinstance(value, dict):
        return {key: _with_texts(item, made, key in _TEXT_KEYS) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_texts(item, made, is_prompt) for item in value]
    if isinstance(value, str):
        return _text(value, made if is_prompt else {})
    return value


def _text(text: str, made: dict[str, Opening]) -> Text:
    """An opening that is made up keeps its count of words: filler takes the place of the rest."""
    parts: list[str | Filler | Opening] = []
    pieces = _RUN.split(text)
    for piece, run in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
        words = len(run) // len(FILLER)
        found = _START.match(piece)
        if found and found[1] in made:
            parts += [piece[: found.start(1)], made[found[1]]]
            words += len(piece.split()) - MIN_WORDS
        else:
            parts.append(piece)
        parts.append(Filler(words) if words >= _SHORTEST_RUN else FILLER * words)
    joined: list[str | Filler | Opening] = []
    for part in filter(None, parts):
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        else:
            joined.append(part)
    return Text(tuple(joined))
