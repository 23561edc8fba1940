"""Requests in waves. Each wave starts when the one before it has ended, and has its own time zero."""

from collections.abc import Iterable

from msgspec.structs import replace

from loadgen.model.request import Request


def has_waves(requests: Iterable[Request]) -> bool:
    return any(request.waits for request in requests)


def waves_of(requests: Iterable[Request]) -> list[list[Request]]:
    waves: list[list[Request]] = []
    for request in requests:
        if request.waits or not waves:
            waves.append([])
        waves[-1].append(request)
    return waves


def joined(waves: Iterable[Iterable[Request]]) -> list[Request]:
    """One after another. Whichever request now opens a later wave is the one that waits."""
    requests: list[Request] = []
    for wave in waves:
        for place, request in enumerate(wave):
            requests.append(replace(request, waits=place == 0 and bool(requests)))
    return requests


def in_order(requests: Iterable[Request]) -> list[Request]:
    """As they leave: wave by wave, and by their times within each."""
    return joined(sorted(wave, key=lambda request: request.at) for wave in waves_of(requests))
