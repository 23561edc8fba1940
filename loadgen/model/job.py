"""All that a sender needs, in this process or another."""

from msgspec import Struct
from msgspec.structs import replace

from loadgen.model.answers import Canary
from loadgen.model.endpoint import Calibration, Dialect, Endpoint, Target
from loadgen.model.think import ThinkTime
from loadgen.model.trial import PLAYBACK, Phase


class Timeouts(Struct, kw_only=True, frozen=True):
    stall: float = 60.0
    first_token: float = 600.0
    total: float = 1800.0
    defaults: frozenset[str] = frozenset()  # those that the user did not set


class Job(Struct, kw_only=True, frozen=True):
    target: Target
    endpoint: Endpoint
    timeouts: Timeouts = Timeouts()
    seed: int = 0
    checks: bool = True  # answers are judged at all
    check_content: bool = False  # by their markers and by canaries too
    canaries: tuple[Canary, ...] = ()
    think: ThinkTime | None = None
    batch_reads: bool | None = None  # None: when the load needs it
    origin: float = 0.0  # the run's start on the monotonic clock

    @property
    def dialect(self) -> Dialect:
        return self.endpoint.dialect

    @property
    def calibration(self) -> Calibration:
        return self.endpoint.calibration

    def think_in(self, phase: Phase) -> ThinkTime | None:
        """A recording has its own pace, and suspects must overlap again as they did."""
        return None if phase.recorded or phase.resent else self.think

    def batches_in(self, phase: Phase) -> bool | None:
        """Suspects, episodes and shrunk cases turn on the very moment at which an answer ends."""
        is_load = phase == PLAYBACK or not (phase.recorded or phase.resent)
        return self.batch_reads if is_load else False

    def speaking(self, dialect: Dialect) -> "Job":
        return replace(self, endpoint=replace(self.endpoint, dialect=dialect))

    def calibrated(self, calibration: Calibration) -> "Job":
        return replace(self, endpoint=replace(self.endpoint, calibration=calibration))
