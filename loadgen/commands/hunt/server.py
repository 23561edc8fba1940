"""All that a hunt sees of the server."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from loadgen.model.answers import Canary, Heard
from loadgen.model.failure import Aftermath
from loadgen.model.format import Metrics
from loadgen.model.record import Record
from loadgen.model.request import Request


class WaveTimeouts(NamedTuple):
    silence_s: Callable[[Sequence[Request]], float]  # for as long as these are open and none advances
    total_s: float  # after this, a wave that still advances is only slow, and is hung up on


class Answers(NamedTuple):
    heard: list[Heard]  # in the order of the requests. One that was never sent is left out.
    seconds: float
    longest_silence_s: float


class Remains(NamedTuple):
    """What a probe found, with the lines that the server has logged since it was last made ready."""

    after: Aftermath
    last_words: str | None = None
    failed_probes: tuple[Heard, ...] = ()  # those that failed before one passed


class Grounds(Protocol):
    @property
    def can_restart(self) -> bool: ...

    @property
    def restart_s(self) -> float:
        """How long the last restart took, or 0."""

    @property
    def metrics(self) -> Metrics: ...

    def now(self) -> float: ...

    def counts(self, record: Record) -> bool:
        """Whether the user's rules hold it against the server."""

    async def ready(self, fresh: bool) -> bool:
        """Get a server that answers, or raise. Gives whether it has just started."""

    async def send(self, wave: Sequence[Request], patience: WaveTimeouts) -> Answers: ...

    async def probe(self, patience_s: float) -> Remains: ...

    def spoil(self) -> None:
        """Its answers have gone wrong for good, which no probe shows. Only a restart makes it ready."""

    async def learn_canaries(self, with_logprobs: bool, adapters: Sequence[str]) -> tuple[Canary, ...]: ...
