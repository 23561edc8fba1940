"""What the exchanges of one trial share."""

from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from loadgen.checks.table import checks_for
from loadgen.load.batching import Pressure
from loadgen.masking import Redactor
from loadgen.model.job import Job
from loadgen.model.traffic import LoadEvent
from loadgen.net.client import Http

if TYPE_CHECKING:
    from loadgen.load.exchange import Exchange

_ADVANCE_CACHE_S = 0.05  # thousands may time out together, and each would look at all the others


class Sender:
    def __init__(
        self, job: Job, http: Http, emit: Callable[[LoadEvent], None], trial: int = 0, batches: bool | None = False
    ) -> None:
        self.job = job
        self.http = http
        self.emit = emit
        self.trial = trial
        self.redact = Redactor(job.target.secrets)
        self.checks = checks_for(job)
        self.idle_answers = {canary.request.body: canary.idle for canary in job.canaries}
        self.open: set[Exchange] = set()
        self.pressure = Pressure(batches, job.calibration)
        self.last_ok_at = 0.0
        self._looked_at = 0.0
        self._advanced_at = 0.0

    def advanced_at(self) -> float:
        """When any request last got a token."""
        now = monotonic()
        if now - self._looked_at > _ADVANCE_CACHE_S:
            times = [exchange.reader.answer.progress_at or 0.0 for exchange in self.open]
            self._looked_at = now
            self._advanced_at = max([self.last_ok_at, *times])
        return self._advanced_at
