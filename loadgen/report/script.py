"""Requests as Python source, for repro.py. Every string passes through `ascii`, so none can break out."""

import json
import math
import re
from hashlib import blake2b
from itertools import groupby
from typing import Any, NamedTuple

from msgspec.structs import replace

from loadgen.model.format import Json
from loadgen.model.job import Job
from loadgen.model.request import BODY, CANARY, PLAIN, Request
from loadgen.protocols.bodies import PROMPTS, options_in
from loadgen.protocols.encode import encode, hang_up_delay, route
from loadgen.protocols.greedy import greedy
from loadgen.store.files import scrubbed
from loadgen.text import estimate_tokens
from loadgen.workload.prompts import FILLER

_TEXT_KEYS = (*PROMPTS, "content")
_FILLED = re.compile(rf"([a-z ]{{1,90}}?)((?:{FILLER})*)")
_OPENINGS_A_LINE = 2
FORCED = "forced"  # stands for a check, where the failure is an answer that was cut short
_REFERENCE = "Go on counting: 311, 312, 313, 314,"
_REFERENCE_TOKENS = 16
_STOP_FIELDS = ("stop", "stop_words", "sampling_param_stop")
# As the check of usage has them.
_PROMPT_FACTOR = 1.25
_GUESSED_FACTOR = 3.0
_TEMPLATE_TOKENS = 16


class _Call(NamedTuple):
    source: str
    opening: str | None  # the words that its source refers to as `opening`


def probe_source(job: Job, probe: Request, patience_s: float) -> str:
    """loadgen's own, so it carries whatever the model cannot do without."""
    return _call(encode(probe, job.dialect), job, None, f"total_s={round(patience_s, 1)!r}").source


def reference_source(job: Job, probe: Request, check: str | None) -> str:
    """A request that is known to be fine at first, for a failure that spoils the very request that sets it off."""
    messages = [{"role": "user", "content": _REFERENCE}]
    tokens = estimate_tokens(_REFERENCE) + job.calibration.overhead
    request = replace(probe, messages=messages, input_tokens=tokens, output_tokens=_REFERENCE_TOKENS, own_text=True)
    return _call(greedy(encode(request, job.dialect), job.dialect), job, check).source


def request_lines(case: tuple[Request, ...], job: Job, check: str | None) -> list[str]:
    """Neighbours that differ only in their opening words are written once, as a loop."""
    calls = (_call(request, job, check) for request in case)
    return [_statement(list(alike)) for _, alike in groupby(calls, key=lambda call: call.source)]


def _statement(alike: list[_Call]) -> str:
    source, opening = alike[0]
    if not opening:
        return f"REQUESTS += [{source}]" + (f" * {len(alike)}" if len(alike) > 1 else "")
    openings = [ascii(call.opening) for call in alike]
    rows = [openings[start : start + _OPENINGS_A_LINE] for start in range(0, len(openings), _OPENINGS_A_LINE)]
    listed = "".join(f"\n    {', '.join(row)}," for row in rows)
    return f"for opening in [{listed}\n]:\n    REQUESTS.append({source})"


def _call(request: Request, job: Job, check: str | None, *more: str) -> _Call:
    openings: list[str] = []
    body = json.loads(scrubbed(request.body or b"{}", job.target.secrets))
    arguments = [
        f"route={route(job.dialect, bool(request.stream))!a}",
        f"body={_literal(body, openings if request.kind == PLAIN else None)}",
    ]
    if request.at:
        arguments.append(f"at={request.at!r}")
    if not request.stream and "first_token" in job.timeouts.defaults:  # its first token is its last
        arguments.append("first_s=TOTAL_S")
    if request.hang_up_tokens:
        arguments.append(f"hang_up_tokens={request.hang_up_tokens}")
    if (delay := hang_up_delay(request, job.calibration)) is not None:
        arguments.append(f"hang_up_s={delay!r}")
    arguments += [f"{name}={_literal(value, None)}" for name, value in _for_check(request, job, check).items()]
    arguments += more
    return _Call(f"dict({', '.join(arguments)})", next(iter(openings), None))


def _for_check(request: Request, job: Job, check: str | None) -> Json:
    """What the script must know to judge this request's answer."""
    if check == FORCED and request.forced and job.calibration.honours_length:
        return {"forced": request.output_tokens}
    if check == "drift" and request.kind == CANARY:
        return {"canary": blake2b(request.body or b"", digest_size=4).hexdigest()}
    if check == "stop":
        options = options_in(request.body)
        asked: object = next(filter(None, map(options.get, _STOP_FIELDS)), [])
        stops = asked if isinstance(asked, list) else [asked]
        return {"stops": [stop for stop in stops if stop and isinstance(stop, str)]}
    if check == "usage":
        return {"limit": request.output_tokens, "prompt": _believable_counts(request)}
    return {}


def _believable_counts(request: Request) -> list[int | None]:
    """Of its prompt. A user's own may hold images or tools, so it has no most."""
    if request.own_text or request.turn or request.kind == BODY:
        return [max(1, math.ceil(request.input_tokens / _GUESSED_FACTOR) - _TEMPLATE_TOKENS), None]
    fewest = math.ceil(request.input_tokens / _PROMPT_FACTOR) - _TEMPLATE_TOKENS
    return [max(1, fewest), int(request.input_tokens * _PROMPT_FACTOR) + _TEMPLATE_TOKENS]


def _literal(value: Any, openings: list[str] | None) -> str:
    """Given `openings`, filler is written as a product, and the words before it are added to that list."""
    if isinstance(value, dict):
        return "{" + ", ".join(_member(key, item, openings) for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_literal(item, openings) for item in value) + "]"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    if isinstance(value, str) and openings is not None:
        return _text(value, openings)
    return ascii(value)


def _member(key: str, value: Any, openings: list[str] | None) -> str:
    return f"{key!a}: {_literal(value, openings if key in _TEXT_KEYS else None)}"


def _text(text: str, openings: list[str]) -> str:
    if not (found := _FILLED.fullmatch(text)):
        return ascii(text)
    opening, filler = found.groups()
    openings.append(opening)
    return f"opening + {FILLER!a} * {len(filler) // len(FILLER)}" if filler else "opening"
