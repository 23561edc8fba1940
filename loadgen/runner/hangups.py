"""Hold the records of hang-ups for a moment, so that those of one cut can be weighed together."""

import math
from collections.abc import Callable

from loadgen.model.job import Job
from loadgen.model.record import Record
from loadgen.model.traffic import Ended, LoadEvent, Sent
from loadgen.store.recorder import Recorder
from loadgen.verdict.silence import Overdue, find_overdue

_SAME_CUT_S = 0.25  # each worker hears of a cut at its next poll
# A record's error is data that signatures are made from, so it holds no figure.
_ERRORS = {
    "timeout": "no answer for far longer than any other request waited",
    "stalled": "the stream gave no token for far longer than any other",
}


class HangUps:
    """It stands between the senders and the journal, because only here are the requests of all workers seen."""

    def __init__(self, recorder: Recorder, job: Job, trial: int, emit: Callable[[LoadEvent], None]) -> None:
        self._recorder = recorder
        self._job = job
        self._trial = trial
        self._emit = emit
        self._held: list[Ended] = []

    def take(self, event: LoadEvent) -> None:
        if isinstance(event, Ended) and event.record.outcome == "cancelled":
            if self._held and event.record.end_s - self._held[-1].record.end_s > _SAME_CUT_S:
                self.release()
            self._held.append(event)
            return
        if self._held and isinstance(event, Sent | Ended):
            self.release()
        self._emit(event)

    def release(self) -> None:
        held = self._held
        self._held = []
        cut = [ended.record for ended in held]
        tally = self._recorder.fold.trials[self._trial]
        for overdue in list(find_overdue(cut, tally, self._oldest_open_s(cut), self._job.calibration.window)):
            self._mark(overdue)
        for ended in held:
            self._emit(ended)

    def _oldest_open_s(self, cut: list[Record]) -> float:
        ended = {(record.index, record.turn) for record in cut}
        others = (entry.seen.start_s for key, entry in self._recorder.flight.open.items() if key not in ended)
        return next(others, math.inf)

    def _mark(self, overdue: Overdue) -> None:
        record = overdue.record
        if overdue.clear and not self._has_own_limit(record):
            record.outcome = record.silent_outcome
            record.error = _ERRORS[record.outcome]
        else:
            record.overdue = True

    def _has_own_limit(self, record: Record) -> bool:
        """Whoever set a timeout has said that a shorter silence is no failure."""
        limit = "stall"
        if record.ttft_ms is None:
            limit = "first_token" if record.stream else "total"
        return limit not in self._job.timeouts.defaults
