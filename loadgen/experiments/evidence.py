"""Decide which failures become incidents, and keep them up to date on disk."""

from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from loadgen.experiments.recorder import Recorder
from loadgen.model import Job, Json, Record
from loadgen.results.failure import describe_failure
from loadgen.results.incident import Incident, Seen, entry_of, write_incident
from loadgen.results.signatures import signature
from loadgen.version import __version__

CAP = 20
_REPEATS_CAP = 10  # the places above this are kept for signatures not yet seen
_SAME_EVENT_S = 2.0
JUDGING = ("max_error_rate", "allow", "slo", "stall_timeout", "first_token_timeout", "timeout", "check_content")


@dataclass
class _Draft:
    folder: str
    requests: list[tuple[Seen, str]]
    complete: bool
    failure: Json
    concurrency: int | None
    opened_s: float
    record: Record | None
    log: list[str]
    signatures: set[str] = field(default_factory=set)
    settled: bool = False


class Evidence:
    def __init__(self, recorder: Recorder, job: Job, log_tail: Callable[[], list[str]]) -> None:
        self._recorder, self._job, self._log_tail = recorder, job, log_tail
        self.scrapes: deque[tuple[float, dict[str, float]]] = deque(maxlen=1000)
        self.enabled = True
        self._seen: Counter[str] = Counter(row["signature"] for row in recorder.fold.incidents)
        self._draft: _Draft | None = None
        self._writer = ThreadPoolExecutor(1)  # hundreds of long prompts must not hold up the streams
        self._writes: list[Future[None]] = []

    def metrics_before(self, at_s: float) -> dict[str, float] | None:
        return next((values for t, values in reversed(self.scrapes) if t <= at_s), None)

    def begin_trial(self) -> None:
        self._draft = None
        self.scrapes.clear()  # those of another load would mislead

    def on_failure(self, record: Record, concurrency: int | None) -> None:
        draft, count = self._draft, len(self._recorder.fold.incidents)
        if not self.enabled or (count >= CAP and not draft):
            return
        key = signature(record.error)
        if draft and record.end_s - draft.opened_s < _SAME_EVENT_S:
            if len(draft.signatures) < 50:
                draft.signatures.add(key)
                self._seen.setdefault(key, 1)
        elif count < CAP and (not self._seen[key] or (not draft and count < _REPEATS_CAP)):
            self._seen[key] += 1
            self.open(record.trial, record, *self._recorder.flight.around(record), concurrency)

    def open(
        self,
        trial: int,
        record: Record | None,
        requests: list[tuple[Seen, str]],
        complete: bool,
        concurrency: int | None,
        failure: Json | None = None,
    ) -> None:
        recorder = self._recorder
        self.settle(force=True)
        at = record.onset_s if record else recorder.now()
        failure = (failure or describe_failure(record, {})) | {"metrics": self.metrics_before(at)}
        folder, key = f"incidents/{len(recorder.fold.incidents) + 1:03}", signature(failure["message"])
        self._draft = _Draft(
            folder, requests, complete, failure, concurrency, recorder.now(), record, self._log_tail(), {key}
        )
        self._write(self._draft)
        recorder.log(
            "incident",
            folder=folder,
            trial=trial,
            outcome=failure["outcome"],
            signature=key,
            metrics=failure["metrics"],
        )

    def settle(self, force: bool = False) -> None:
        """Write the outcomes of the requests that were still in flight at the failure."""
        draft = self._draft
        if draft and not draft.settled and (force or all(seen.record for seen, _ in draft.requests)):
            draft.settled, draft.log = True, self._log_tail()
            self._write(draft)

    def end_trial(self, trial: int, probe: Json, concurrency: int | None, failure: Json | None) -> None:
        """`failure` is the trial's, if it failed. It may be one that no single request showed."""
        flight, kept = self._recorder.flight, self._recorder.fold.incidents
        # A soak's stretches are one trial, so a clean stretch still carries the failure of an earlier one.
        wanted = len(kept) < _REPEATS_CAP and all(incident["trial"] != trial for incident in kept)
        if not self._draft and failure and self.enabled and wanted and (last := flight.last()):
            requests, complete = flight.around(last)
            overlapping = [(seen, "overlap" if role == "failed" else role) for seen, role in requests]
            self.open(trial, None, overlapping, complete, concurrency, failure)
        if draft := self._draft:
            if draft.record:
                draft.failure |= describe_failure(draft.record, probe)
            if probe.get("message"):
                draft.signatures.add(signature(probe["message"]))
            draft.settled, draft.log = True, probe.get("log_tail") or self._log_tail()
            self._write(draft)

    def _write(self, draft: _Draft) -> None:
        incident = self.describe(draft.requests, draft.failure, draft.signatures, draft.concurrency)
        incident.complete = draft.complete
        contents = [seen.request.body or b"" for seen, _ in draft.requests]
        folder = self._recorder.fold.folder / draft.folder
        self._writes.append(
            self._writer.submit(write_incident, folder, incident, contents, draft.log, self._job.target.secrets)
        )

    def describe(
        self, requests: list[tuple[Seen, str]], failure: Json, signatures: set[str], concurrency: int | None
    ) -> Incident:
        job, run, origin = self._job, self._recorder.fold.run, requests[0][0].start_s
        return Incident(
            loadgen=__version__,
            started=run["started"],
            failure=failure | {"offset_s": round((failure.get("at_s") or origin) - origin, 4)},
            signatures=sorted(signatures),
            dialect=job.dialect,
            calibration=job.calibration,
            seed=job.seed,
            judging={name: run["settings"][name] for name in JUDGING if name in run["given"]}
            | {"check_content": job.check_content},
            concurrency=concurrency,
            requests=[entry_of(seen, role, origin) for seen, role in requests],
        )

    def close(self) -> OSError | None:
        """Wait for the writes, and give the first error among them."""
        self.settle(force=True)
        self._writer.shutdown()
        for write in self._writes:
            if isinstance(error := write.exception(), OSError):
                return error
            write.result()
        return None
