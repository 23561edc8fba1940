"""A case is the requests of one trial, each with its body and its time."""

import math
from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.model.incident import Incident, IncidentRequest
from loadgen.model.request import Request
from loadgen.model.waves import has_waves, joined, waves_of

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
