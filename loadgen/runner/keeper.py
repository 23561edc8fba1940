"""Follows a shrink, and keeps its best case on disk, so that a run cut short still hands one over."""

from collections import defaultdict, deque
from collections.abc import Hashable

from msgspec.structs import replace

from loadgen.model.events import Concluded, Conclusions, IncidentOpened
from loadgen.model.incident import Witness
from loadgen.model.job import Job
from loadgen.model.record import Record
from loadgen.model.request import Request
from loadgen.model.result import TrialResult
from loadgen.model.summary import ShrunkCounts
from loadgen.model.traffic import Seen
from loadgen.report.incident import describe_incident
from loadgen.report.progress import Progress
from loadgen.report.reproducer import Reproducer, write_reproducer
from loadgen.report.words import activity
from loadgen.report.words.finding import describe_finding
from loadgen.search.reproduce import Likeness
from loadgen.search.shrink.case import Case
from loadgen.search.shrink.edits import shape
from loadgen.search.shrink.shrinker import Best
from loadgen.store.files import disk_error
from loadgen.store.flight import Scene
from loadgen.store.folder import incident_name
from loadgen.store.incidents import write_incident
from loadgen.store.recorder import Recorder

_INCIDENT = incident_name(1)


class Keeper:
    def __init__(self, recorder: Recorder, progress: Progress, job: Job) -> None:
        self._recorder = recorder
        self._progress = progress
        self._job = job
        self._smallest = 0

    def on_trial(self, result: TrialResult, case: Case, how: Likeness) -> None:
        self._progress.step(activity.candidate(result.start.trial, case, how, self._smallest))

    def on_starting_afresh(self) -> None:
        self._progress.note(activity.STARTING_AFRESH)

    def on_best(self, best: Best) -> None:
        fold = self._recorder.fold
        job = self._job
        sighting = best.proof.sighting
        assert sighting  # a proof is a trial that failed
        self._smallest = len(best.case)
        failure = replace(sighting.failure, incident=_INCIDENT, at_s=None)
        scene = _scene(best, failure.message)
        incident = describe_incident(fold.run, job, scene, failure, sighting.signatures, best.case[0].ceiling)
        bodies = [request.body or b"" for request in best.case]
        log = best.proof.probe.aftermath.log_tail if best.proof.probe else []
        finding = best.finding
        words = describe_finding(finding)
        try:
            write_incident(fold.folder / _INCIDENT, incident, bodies, log, job.target.secrets)
            write_reproducer(fold, job, Reproducer(best.case, failure, words, best.repeats, log))
        except OSError as error:
            raise disk_error(error, fold.folder) from None
        if not fold.incidents:
            self._recorder.log(IncidentOpened(folder=_INCIDENT, trial=0, outcome=failure.outcome))
        counts = ShrunkCounts(requests=len(best.case), attempts=finding.attempts, reproduced=finding.reproduced)
        found = Conclusions(shrunk=counts, finding=words, failure=failure, minimal=finding.minimal, limit=finding.limit)
        self._recorder.log(Concluded(values=found))


def _scene(best: Best, error: str | None) -> Scene:
    """Each request gets the record of an equal one from the trial that failed."""
    records: dict[Hashable, deque[Record | None]] = defaultdict(deque)
    for seen in sorted(best.proof.ended, key=lambda seen: seen.start_s):
        records[_as_planned(seen.request)].append(seen.record)
    witnesses = []
    for request in best.case:
        twins = records[_as_planned(request)]
        record = twins.popleft() if twins else None
        role = "failed" if record and record.error == error else "overlap"
        witnesses.append(Witness(Seen(request, request.at, record), role))
    return Scene(witnesses)


def _as_planned(request: Request) -> Hashable:
    """Sending works out the time of a hang-up."""
    return shape(replace(request, hang_up_s=None))
