"""Requests as Python source, for repro.py. Every string passes through `ascii`, so none can break out."""

import json
import math
import re
from itertools import groupby
from typing import Any, NamedTuple

from loadgen.model.job import Job
from loadgen.model.request import PLAIN, Request
from loadgen.protocols.bodies import PROMPTS
from loadgen.protocols.encode import encode, hang_up_delay, route
from loadgen.store.files import scrubbed
from loadgen.workload.prompts import FILLER

_TEXT_KEYS = (*PROMPTS, "content")
_FILLED = re.compile(rf"([a-z ]{{1,90}}?)((?:{FILLER})*)")
_OPENINGS_A_LINE = 2
_PROBE_TOKENS = 4


class _Call(NamedTuple):
    source: str
    opening: str | None  # the words that its source refers to as `opening`


def probe_source(job: Job) -> str:
    messages = [{"role": "user", "content": "Say yes"}]
    probe = Request(index=0, messages=messages, output_tokens=_PROBE_TOKENS, stream=False, forced=True)
    body = json.loads(encode(probe, job.dialect).body or b"")
    return f"dict(route={route(job.dialect, False)!a}, body={_literal(body, None)})"


def request_lines(case: tuple[Request, ...], job: Job) -> list[str]:
    """Neighbours that differ only in their opening words are written once, as a loop."""
    calls = (_call(request, job) for request in case)
    return [_statement(list(alike)) for _, alike in groupby(calls, key=lambda call: call.source)]


def _statement(alike: list[_Call]) -> str:
    source, opening = alike[0]
    if not opening:
        return f"REQUESTS += [{source}]" + (f" * {len(alike)}" if len(alike) > 1 else "")
    openings = [ascii(call.opening) for call in alike]
    rows = [openings[start : start + _OPENINGS_A_LINE] for start in range(0, len(openings), _OPENINGS_A_LINE)]
    listed = "".join(f"\n    {', '.join(row)}," for row in rows)
    return f"for opening in [{listed}\n]:\n    REQUESTS.append({source})"


def _call(request: Request, job: Job) -> _Call:
    openings: list[str] = []
    body = json.loads(scrubbed(request.body or b"{}", job.target.secrets))
    arguments = [
        f"route={route(job.dialect, bool(request.stream))!a}",
        f"body={_literal(body, openings if request.kind == PLAIN else None)}",
    ]
    if request.at:
        arguments.append(f"at={request.at!r}")
    if request.hang_up_tokens:
        arguments.append(f"hang_up_tokens={request.hang_up_tokens}")
    if (delay := hang_up_delay(request, job.calibration)) is not None:
        arguments.append(f"hang_up_s={delay!r}")
    if request.forced and job.calibration.honours_length:
        arguments.append(f"forced={request.output_tokens}")
    return _Call(f"dict({', '.join(arguments)})", next(iter(openings), None))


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
