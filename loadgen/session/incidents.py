"""Decide which failures become incidents, and keep them up to date on disk."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.error_text import signature
from loadgen.model.answers import Seen
from loadgen.model.endpoint import Job
from loadgen.model.events import IncidentOpened, Scrape
from loadgen.model.failure import Aftermath, Failure, Witness
from loadgen.model.format import Metrics
from loadgen.model.record import Record
from loadgen.model.request import Request
from loadgen.report.failures import describe_failure, describe_incident
from loadgen.store.flight import Scene
from loadgen.store.folder import incident_name
from loadgen.store.incidents import write_incident
from loadgen.store.state import Recorder
from loadgen.store.trial import ErrorKind, kind_of
from loadgen.verdict.trial import blamed_request

CAP = 20  # each can be a hundred megabytes
_REPEATS_CAP = 10  # the places above this are kept for signatures not yet seen
SAME_EVENT_S = 2.0  # when a batch or a server fails, its requests do within this
_MOST_SIGNATURES = 50  # of one event
_SCRAPES_KEPT = 1000  # a hang is dated back by up to half an hour


@dataclass
class _Draft:
    job: Job
    scene: Scene
    failure: Failure
    record: Record | None
    concurrency: int | None
    folder: str
    opened_s: float
    log: list[str]
    signatures: set[str]
    settled: bool = False


class _LastError(NamedTuple):
    """One that the server has not yet survived."""

    record: Record
    scene: Scene


class IncidentRecorder:
    def __init__(self, recorder: Recorder, log_tail: Callable[[], list[str]]) -> None:
        self._recorder = recorder
        self._log_tail = log_tail
        self._scrapes: deque[Scrape] = deque(maxlen=_SCRAPES_KEPT)
        self._known = {incident.signature for incident in recorder.state.incidents}
        self._draft: _Draft | None = None
        self._last_errors: dict[ErrorKind, _LastError] = {}
        # Tolerated errors leave a place for the crash that may follow them.
        self._cap = CAP - 1 if recorder.state.rules.max_error_rate else CAP
        self._writer = ThreadPoolExecutor(1)  # hundreds of long prompts must not hold up the streams
        self._writes: list[Future[None]] = []

    def note_metrics(self, scrape: Scrape) -> None:
        self._scrapes.append(scrape)

    def metrics_before(self, at_s: float) -> Metrics | None:
        return next((scrape.values for scrape in reversed(self._scrapes) if scrape.t <= at_s), None)

    def begin_trial(self) -> None:
        self._draft = None
        self._last_errors = {}
        self._scrapes.clear()  # those of another load would mislead

    def on_failure(self, job: Job, record: Record, concurrency: int | None) -> None:
        """A trial's first failure gets an incident, and after that each new signature does."""
        self._keep_if_last(record)
        draft = self._draft
        count = len(self._recorder.state.incidents)
        words = signature(record.error)
        if draft and record.end_s - draft.opened_s < SAME_EVENT_S:
            if len(draft.signatures) < _MOST_SIGNATURES:
                draft.signatures.add(words)
                self._known.add(words)
        elif count < self._cap and (words not in self._known or (not draft and count < _REPEATS_CAP)):
            self._known.add(words)
            scene = self._recorder.flight.around(record)
            self._open(job, record.trial, scene, describe_failure(record, Aftermath()), record, concurrency)

    def of_scene(self, job: Job, trial: int, scene: Scene, record: Record, concurrency: int | None) -> None:
        """For a failure that only an inquest showed, when its requests have long ended."""
        if len(self._recorder.state.incidents) < CAP:
            self._known.add(signature(record.error))
            self._open(job, trial, scene, describe_failure(record, Aftermath()), record, concurrency)

    def of_preflight(self, job: Job, request: Request, record: Record, after: Aftermath) -> None:
        scene = Scene([Witness(Seen(request, record.start_s, record), "failed")])
        self._open(job, 0, scene, describe_failure(record, Aftermath()), record, 1)
        self._conclude(after)

    def end_trial(self, job: Job, trial: int, after: Aftermath, failure: Failure | None, ceiling: int | None) -> None:
        """`failure` is the trial's, if it failed. It may be one that no single request showed."""
        if failure:
            self._open_for_crash(job, trial, failure, ceiling)
        if failure and not self._draft and self._has_room_for(trial):
            if scene := self._recorder.flight.at_the_end():
                self._open(job, trial, scene, failure, None, ceiling)
        self._conclude(after)

    def settle(self) -> None:
        """Once the requests that were in flight at the failure have ended, write their outcomes."""
        draft = self._draft
        if draft and not draft.settled and all(witness.seen.record for witness in draft.scene.witnesses):
            self._settle_now()

    def close(self) -> OSError | None:
        """Wait for the writes, and give the first error among them."""
        self._settle_now()
        self._writer.shutdown()
        for write in self._writes:
            if isinstance(error := write.exception(), OSError):
                return error
            write.result()
        return None

    def _keep_if_last(self, record: Record) -> None:
        """Where errors are tolerated, only the probe tells which was fatal. By then its scene would be forgotten."""
        state = self._recorder.state
        if not state.rules.max_error_rate:
            return
        last = state.trials[record.trial].survival.last_errors
        kind = kind_of(record)
        if last.get(kind) is record:
            self._last_errors = {other: kept for other, kept in self._last_errors.items() if other in last}
            self._last_errors[kind] = _LastError(record, self._recorder.flight.around(record))

    def _open_for_crash(self, job: Job, trial: int, failure: Failure, ceiling: int | None) -> None:
        """A server that was lost gets an incident apart from those of the errors that it had survived."""
        state = self._recorder.state
        trial_stats = state.trials[trial]
        if (
            not (state.rules.max_error_rate and trial_stats.probe and trial_stats.probe.failed)
            or len(state.incidents) >= CAP
        ):
            return
        record = blamed_request(trial_stats, state.rules)
        if record and self._draft and self._draft.record is record:
            return
        if last := record and self._last_errors.get(kind_of(record)):
            self._open(job, trial, last.scene, failure, last.record, ceiling)
        elif scene := self._recorder.flight.at_the_end():
            self._open(job, trial, scene, failure, None, ceiling)

    def _has_room_for(self, trial: int) -> bool:
        """A soak's stretches are one trial, so a clean stretch still carries the failure of an earlier one."""
        kept = self._recorder.state.incidents
        return len(kept) < _REPEATS_CAP and all(incident.trial != trial for incident in kept)

    def _open(
        self, job: Job, trial: int, scene: Scene, failure: Failure, record: Record | None, concurrency: int | None
    ) -> None:
        recorder = self._recorder
        self._settle_now()
        metrics = self.metrics_before(record.onset_s if record else recorder.now())
        words = signature(failure.message)
        self._draft = _Draft(
            job=job,
            scene=scene,
            failure=replace(failure, metrics=metrics),
            record=record,
            concurrency=concurrency,
            folder=incident_name(len(recorder.state.incidents) + 1),
            opened_s=recorder.now(),
            log=self._log_tail(),
            signatures={words},
        )
        self._write(self._draft)
        folder = self._draft.folder
        recorder.log(
            IncidentOpened(folder=folder, trial=trial, outcome=failure.outcome, signature=words, metrics=metrics)
        )

    def _settle_now(self) -> None:
        draft = self._draft
        if draft and not draft.settled:
            draft.settled = True
            draft.log = self._log_tail()
            self._write(draft)

    def _conclude(self, after: Aftermath) -> None:
        if not (draft := self._draft):
            return
        if draft.record:
            draft.failure = replace(describe_failure(draft.record, after), metrics=draft.failure.metrics)
        if after.message:
            draft.signatures.add(signature(after.message))
        draft.settled = True
        draft.log = after.log_tail or self._log_tail()
        self._write(draft)

    def _write(self, draft: _Draft) -> None:
        state = self._recorder.state
        incident = describe_incident(
            state.run, draft.job, draft.scene, draft.failure, draft.signatures, draft.concurrency
        )
        bodies = [witness.seen.request.body or b"" for witness in draft.scene.witnesses]
        secrets = draft.job.target.secrets
        self._writes.append(
            self._writer.submit(write_incident, state.folder / draft.folder, incident, bodies, draft.log, secrets)
        )
