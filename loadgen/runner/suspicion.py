"""Stops a long load when the server may be out. The probe that follows decides whether it is."""

from loadgen.model.record import BLAMELESS, SILENT, Record
from loadgen.store.recorder import Recorder
from loadgen.store.tally import Tally
from loadgen.verdict.judge import failure_is_certain
from loadgen.verdict.patterns.find import lacks_upstream

# Errors in a row that are worth a pause: one for each user, within these bounds.
_SHORTEST_STREAK = 3
_LONGEST_STREAK = 16
_SHEDDING_S = 1.0  # with no ok request for this long, a full queue is no longer serving the rest


class Suspicion:
    def __init__(self, recorder: Recorder, users: int | None, stop_at_failure: bool, limping: bool = False) -> None:
        """`limping`: the gateway has lost some of its servers, and a probe has shown that others still answer."""
        self._limping = limping
        self.last_ok_s = recorder.now()
        self._recorder = recorder
        self._stop_at_failure = stop_at_failure
        self._limit = max(_SHORTEST_STREAK, min(users or _LONGEST_STREAK, _LONGEST_STREAK))
        self._streak: list[Record] = []  # since the last ok request, up to the limit
        self._raised = False
        self._refused = False

    @property
    def first(self) -> Record | None:
        return min(self._streak, key=lambda record: record.onset_s, default=None)

    @property
    def crashed(self) -> bool:
        """A supervisor can have the server back before the probe. Refusals after broken connections still show it."""
        return self._refused and any(record.outcome == "disconnected" for record in self._streak)

    def __call__(self, tally: Tally, record: Record) -> bool:
        if record.outcome == "ok" and not self._raised:
            self._streak = []
            self.last_ok_s = record.end_s
        elif record.outcome not in BLAMELESS and not record.excuse:
            self._on_error(record)
        return self._raised or (self._stop_at_failure and failure_is_certain(tally, self._recorder.fold.rules))

    def _on_error(self, record: Record) -> None:
        if len(self._streak) < self._limit:
            self._streak.append(record)
        self._refused |= record.outcome == "unreachable"
        long_streak = len(self._streak) >= self._limit and not self._is_shedding(record)
        self._raised |= self._refused or long_streak or self._is_hung(record)

    def _is_hung(self, record: Record) -> bool:
        """One request can hang by itself. The server has, if nothing else ended in the later half of that silence."""
        return record.outcome in SILENT and self.last_ok_s < record.onset_s + (record.silent_s or 0) / 2

    def _is_shedding(self, record: Record) -> bool:
        """A full queue or a pool that is partly dead turns many away and serves the rest. That is no outage."""
        serving = bool(self._recorder.flight.open) or record.end_s - self.last_ok_s < _SHEDDING_S
        return serving and (record.outcome == "throttled" or (self._limping and lacks_upstream(record)))
