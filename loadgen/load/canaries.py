"""When a user sends a canary. It takes that user's place, so the level stays what was asked."""

from itertools import cycle

from msgspec.structs import replace

from loadgen.model.answers import Canary
from loadgen.model.request import CANARY_EVERY, Request
from loadgen.model.trial import Trial


class Canaries:
    def __init__(self, canaries: tuple[Canary, ...], trial: Trial) -> None:
        self._requests = cycle(canary.request for canary in canaries)
        self._on = bool(canaries) and not trial.phase.recorded
        self._ended = 0
        # A level of a ramp is short, and may spoil one answer in a full batch. So each user has one there.
        self._opening = trial.share(trial.concurrency or 0) if trial.whole_conversations else 1

    def after(self, request: Request) -> Request | None:
        self._ended += 1
        if self._on and (self._ended <= self._opening or self._ended % CANARY_EVERY == 0):
            return replace(next(self._requests), index=request.index)
        return None
