"""A case's requests as a script sends them: each a body, and what else the script must know of it."""

import json
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from msgspec.structs import replace

from loadgen.checks.schema import schema_wanted
from loadgen.model.endpoint import Dialect
from loadgen.model.format import Json
from loadgen.model.job import Job
from loadgen.model.request import CANARY, PLAIN, Request
from loadgen.protocols.bodies import PROMPTS, choices_wanted, options, options_in, wishes_of
from loadgen.protocols.encode import encode, hang_up_delay, route_of
from loadgen.protocols.greedy import greedy
from loadgen.protocols.table import protocol_named
from loadgen.report.repro.case import Reproducer
from loadgen.store.files import scrubbed
from loadgen.text import estimate_tokens
from loadgen.workload.prompts import CONTROL_ASK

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
