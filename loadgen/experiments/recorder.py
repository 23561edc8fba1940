"""Everything that happens goes through here: to the journal first, then to the fold."""

from collections import Counter
from collections.abc import Callable
from time import monotonic

from fastdigest import TDigest

from loadgen.errors import Inconclusive
from loadgen.model import FORMAT, Ended, Json, LoadEvent, Pulse, Record, Sent
from loadgen.results.flight import Flight
from loadgen.results.fold import Fold
from loadgen.results.journal import Journal
from loadgen.results.stats import stored_digest
from loadgen.text import Redactor

_GAP_CENTROIDS = 60


class Recorder:
    def __init__(self, journal: Journal, fold: Fold, redact: Redactor) -> None:
        self.journal, self.fold, self.redact = journal, fold, redact
        self.origin = monotonic() - fold.now_s  # a resumed run's clock goes on from where it stopped
        self.flight = Flight()
        self.on_disk_error: Callable[[Inconclusive], None] = lambda error: None
        self._gaps = TDigest(_GAP_CENTROIDS)
        self._skipped: Counter[str] = Counter()
        self._details: dict[str, str] = {}

    def now(self) -> float:
        return round(monotonic() - self.origin, 6)

    def log(self, name: str, **fields: object) -> Json:
        event = {"format": FORMAT, "event": name, "t": self.now(), **fields}
        try:
            self.journal.event(event)
        except Inconclusive as error:
            self.on_disk_error(error)
        self.fold.add_event(event)
        return event

    def take(self, event: LoadEvent, trial: int) -> Record | None:
        """Returns the record, if the event is the end of a request."""
        if isinstance(event, Sent):
            self.flight.add(event)
        elif isinstance(event, Ended):
            self.flight.end(event)
            try:
                self.journal.record(event.record)
            except Inconclusive as error:
                self.on_disk_error(error)
                # A failure is reported even if it cannot be kept.
                if not self.fold.rules.counts(event.record):
                    return None
            self.fold.add_record(event.record)
            if event.gaps:
                self._gaps.batch_update(event.gaps)
            return event.record
        elif isinstance(event, Pulse):
            self.log("pulse", trial=trial, lag_ms=event.lag_ms, cpu=event.cpu, seconds=round(event.seconds, 3))
            self.flush(trial)
        else:
            self._skipped[event.reason] += 1
            self._details.setdefault(event.reason, self.redact(event.detail))
        return None

    def flush(self, trial: int) -> None:
        if not self._gaps.is_empty():
            gaps, self._gaps = self._gaps, TDigest(_GAP_CENTROIDS)
            self.log("gaps", trial=trial, digest=stored_digest(gaps))
        while self._skipped:
            reason, count = self._skipped.popitem()
            self.log("skipped", trial=trial, reason=reason, count=count, detail=self._details[reason])
