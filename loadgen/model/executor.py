"""All that a search sees of the world."""

from dataclasses import dataclass, field
from typing import Protocol

from loadgen.model.answers import Seen
from loadgen.model.events import Probe, TrialEnd, TrialStart
from loadgen.model.failure import Occurrence
from loadgen.model.judgement import Judgement
from loadgen.model.record import Record
from loadgen.model.request import Request, Source
from loadgen.model.summary import DECIDED
from loadgen.model.trial import Trial

# What a bench gives back.


class Undecided(Exception):
    """A trial neither passed nor failed, so no search can build on it."""

    def __init__(self, judgement: Judgement) -> None:
        super().__init__(judgement.reason)
        self.judgement = judgement


@dataclass(frozen=True)
class TrialResult:
    """A trial that has been sent, probed and judged."""

    start: TrialStart
    end: TrialEnd
    probe: Probe | None
    judgement: Judgement
    sighting: Occurrence | None = None  # set when it failed
    ended: list[Seen] = field(default_factory=list)  # its last requests
    close: bool = False  # the same trial again might well end otherwise

    @property
    def failed(self) -> bool:
        return self.judgement.verdict == "failed"

    @property
    def errors(self) -> list[tuple[Request, Record]]:
        """Those of its last requests that ended in one."""
        return [(seen.request, seen.record) for seen in self.ended if seen.record and seen.record.error]

    def decided(self) -> "TrialResult":
        if self.judgement.verdict not in DECIDED:
            raise Undecided(self.judgement)
        return self


# All that a search sees of the world.


class Executor(Protocol):
    @property
    def can_restart(self) -> bool:
        """Whether a trial can have a fresh server."""

    async def run(self, trial: Trial, source: Source) -> TrialResult:
        """Send it to a server that answers, probe what is left, and judge it. Raises if that cannot be done."""
