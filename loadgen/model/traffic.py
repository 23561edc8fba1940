"""What a sender reports while it sends."""

import math

from msgspec import Struct

from loadgen.model.answers import Flaws
from loadgen.model.record import Record
from loadgen.model.request import Request, Skipped


class Sent(Struct, gc=False):
    request: Request
    at: float


class Ended(Struct, gc=False):
    record: Record
    gaps: list[float]  # milliseconds between the chunks of an ok answer
    unsent: Request | None = None  # the request, when it never reached the wire
    flaws: Flaws = {}  # what the checks suspect of an ok answer
    text: str = ""  # of an answer with flaws


class Pulse(Struct):
    """The client's own health over about a second."""

    lag_ms: float
    cpu: float
    seconds: float
    kernel_clock: bool = False  # arrivals were timed by the kernel
    batched: bool = False  # some streams have been read several tokens at a time
    waited_s: float = 0.0  # by all users together, from the end of an answer until the client got to it


LoadEvent = Sent | Ended | Pulse | Skipped


class Seen(Struct):
    """A request that was sent, and its record once it has ended."""

    request: Request
    start_s: float
    record: Record | None = None

    @property
    def end_s(self) -> float:
        return self.record.end_s if self.record else math.inf
