"""A trial's verdict, with its reason as data. `report/words/reasons.py` puts each into words."""

from dataclasses import dataclass

from loadgen.model.axis import Axis
from loadgen.model.record import Record
from loadgen.model.slo import Slo
from loadgen.model.summary import Decay, Verdict

_NARROW = 0.25  # of an SLO's limit


@dataclass(frozen=True)
class Excused:
    """A request failed, and the server is not to blame. The judgement's reason says what is."""

    said: str | None


@dataclass(frozen=True)
class NoOkRequest:
    pass


@dataclass(frozen=True)
class NoUsableAnswer:
    unusable: int
    answers: int
    check: str  # the one that suspected most of them


@dataclass(frozen=True)
class KeptWaiting:
    """The users of a closed loop could not send, because loadgen had not got to their answers."""

    share: float  # of their time


@dataclass(frozen=True)
class Unanswered:
    """They were hung up on after an unusual silence, too soon to call it a hang."""

    requests: int
    longest_s: float


@dataclass(frozen=True)
class LevelNotReached:
    peak: int
    asked: int
    thinks: bool = False  # users who pause are seldom all in flight, so it counts those who sent anything


@dataclass(frozen=True)
class HeldBack:
    requests: int


@dataclass(frozen=True)
class Late:
    p90_ms: float


@dataclass(frozen=True)
class SloUnmeasured:
    slo: Slo


@dataclass(frozen=True)
class SloBunched:
    """Tokens arrived together, so their times are not the server's."""

    slo: Slo
    buffered: bool  # otherwise the client's own delay may have done it


@dataclass(frozen=True)
class SloMissed:
    slo: Slo
    value: float
    window_s: float | None = None  # the start of the window that missed it, if not the whole trial


@dataclass(frozen=True)
class SloBlurred:
    """It was missed, but by no more than the client's own delay."""

    miss: SloMissed
    lag_ms: float
    was_the_limit: bool  # the client, and not only for a moment

    @property
    def is_narrow(self) -> bool:
        """Right at a boundary every miss is small, so any delay at all blurs it."""
        return not self.was_the_limit and abs(self.miss.value - self.miss.slo.limit) <= _NARROW * self.miss.slo.limit


@dataclass(frozen=True)
class BacklogGrew:
    before: float  # requests in flight
    after: float
    served_per_s: float


@dataclass(frozen=True)
class LengthCut:
    axis: Axis
    asked: int
    counted: int


@dataclass(frozen=True)
class Unforced:
    """The answers ended by themselves, well before the length that was to be tested."""

    longest: int
    asked: int


@dataclass(frozen=True)
class TooClose:
    """It missed, and on so few requests that may be luck."""

    requests: int


Undelivered = NoOkRequest | KeptWaiting | Unanswered | LevelNotReached | HeldBack | Late | Unforced | TooClose
SloDetail = SloUnmeasured | SloBunched | SloMissed | SloBlurred
Detail = Excused | NoUsableAnswer | Undelivered | SloDetail | Decay | BacklogGrew | LengthCut


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    # Of a failure: errors, probe, slo, backlog, cut, outage or decay. Otherwise a stop reason.
    reason: str = ""
    detail: Detail | None = None
    record: Record | None = None  # the request that failed first
    at_s: float | None = None  # when it failed, where no request did

    @property
    def is_narrow_miss(self) -> bool:
        """The level can neither pass nor be blamed, but those round it can."""
        return isinstance(self.detail, SloBlurred) and self.detail.is_narrow
