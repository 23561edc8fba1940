"""Everything that happens goes through here: to the journal first, then to the fold."""

from collections import Counter
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

import msgspec
from fastdigest import TDigest

from loadgen.errors import Inconclusive
from loadgen.masking import Redactor
from loadgen.model.events import ClientPulse, Event, Notice, Skips, TokenGaps, TrialStart
from loadgen.model.request import Skipped
from loadgen.model.run import Run
from loadgen.model.traffic import Ended, Pulse, Sent
from loadgen.store.files import disk_error, write_atomically, write_json
from loadgen.store.flight import Flight
from loadgen.store.fold import Fold
from loadgen.store.folder import RUN
from loadgen.store.journal import Journal
from loadgen.store.stats import stored_digest

E = TypeVar("E", bound=Event)
_FOREIGN = {"workload", "dialect", "models"}  # a profile may hold a key, and a server may echo one as a model's name
_GAP_CENTROIDS = 60  # a digest is written each second, so it must be small


class Recorder:
    def __init__(
        self,
        journal: Journal,
        fold: Fold,
        redact: Redactor,
        on_disk_error: Callable[[Inconclusive], None],
        on_notice: Callable[[str], None],
    ) -> None:
        self.fold = fold
        self.redact = redact
        self.origin = monotonic() - fold.now_s  # a resumed run's clock goes on from where it stopped
        self.flight = Flight()
        self.saved: set[str] = set()  # the names of the files that `save_file` wrote
        self._journal = journal
        self._on_disk_error = on_disk_error
        self._on_notice = on_notice
        self._gaps = TDigest(_GAP_CENTROIDS)
        self._skipped: Counter[str] = Counter()
        self._details: dict[str, str] = {}

    def now(self) -> float:
        return round(monotonic() - self.origin, 6)

    def log(self, event: E) -> E:
        event.t = self.now()
        try:
            self._journal.event(event)
        except Inconclusive as error:
            self._on_disk_error(error)
        self.fold.add_event(event)
        return event

    def warn(self, text: str) -> None:
        text = self.redact(text)
        if text not in self.fold.notices:
            self.log(Notice(text=text))
            self._on_notice(text)

    def save_run(self, run: Run) -> None:
        stored = msgspec.to_builtins(run)
        for name in stored.keys() & _FOREIGN:
            stored[name] = self.redact.in_value(stored[name])
        self.fold.run = msgspec.convert(stored, Run)
        try:
            write_json(self.fold.folder / RUN, self.fold.run)
        except OSError as error:
            raise disk_error(error, self.fold.folder) from None

    def save_file(self, name: str, content: bytes) -> None:
        self.saved.add(name)
        try:
            write_atomically(self.fold.folder / name, content)
        except OSError as error:
            raise disk_error(error, self.fold.folder) from None

    def begin_trial(self, start: TrialStart) -> None:
        self.flight = Flight()
        self.log(start)

    def take(self, event: Sent | Pulse | Skipped, trial: int) -> None:
        if isinstance(event, Sent):
            self.flight.add(event)
        elif isinstance(event, Pulse):
            event.seconds = round(event.seconds, 3)
            self.log(ClientPulse(trial=trial, **msgspec.structs.asdict(event)))
            self.flush(trial)
        else:
            self._skipped[event.reason] += 1
            self._details.setdefault(event.reason, self.redact(event.detail))

    def keep(self, ended: Ended) -> bool:
        """Of a request that has left `flight`. False if it was lost to a full disk."""
        try:
            self._journal.record(ended.record)
        except Inconclusive as error:
            self._on_disk_error(error)
            if not self.fold.rules.counts(ended.record):  # a failure is reported even if it cannot be kept
                return False
        self.fold.add_record(ended.record)
        if ended.gaps:
            self._gaps.batch_update(ended.gaps)
        return True

    def flush(self, trial: int) -> None:
        if not self._gaps.is_empty():
            self.log(TokenGaps(trial=trial, digest=stored_digest(self._gaps)))
            self._gaps = TDigest(_GAP_CENTROIDS)
        while self._skipped:
            reason, count = self._skipped.popitem()
            self.log(Skips(trial=trial, reason=reason, count=count, detail=self._details[reason]))

    def close(self) -> None:
        self._journal.close()
