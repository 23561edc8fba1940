"""Follows a shrink, and keeps its best case on disk, so that a run cut short still hands one over."""

from collections import defaultdict, deque
from collections.abc import Hashable
from itertools import chain

from msgspec.structs import replace

from loadgen.masking import Quotes
from loadgen.model.events import Concluded, Conclusions, IncidentOpened
from loadgen.model.failure import Aftermath, Sighting
from loadgen.model.incident import Witness
from loadgen.model.job import Job
from loadgen.model.record import Record
from loadgen.model.request import Request
from loadgen.model.result import TrialResult
from loadgen.model.summary import ShrunkCounts
from loadgen.model.traffic import Seen
from loadgen.report.failures import LOG_LINES, describe_failure
from loadgen.report.incident import describe_incident
from loadgen.report.repro.irrelevant import taken_away
from loadgen.report.repro.log import lines_since
from loadgen.report.reproducer import Reproducer, write_reproducer
from loadgen.report.sought import sought_in
from loadgen.report.words import activity
from loadgen.report.words.finding import describe_finding
from loadgen.runner.confirm import Ran, confirm, leave_answering
from loadgen.runner.session import Session
from loadgen.search.reproduce import Likeness
from loadgen.search.shrink.case import Case
from loadgen.search.shrink.edits import shape
from loadgen.search.shrink.quotes import quotes_in, unquoted
from loadgen.search.shrink.shrinker import Best
from loadgen.server.probe import patience
from loadgen.store.files import disk_error
from loadgen.store.flight import Scene
from loadgen.store.folder import incident_name
from loadgen.store.incidents import write_incident

_INCIDENT = incident_name(1)


class Keeper:
    def __init__(self, session: Session, job: Job, original: Case) -> None:
        self._original = original
        self._session = session
        self._recorder = session.recorder
        self._progress = session.progress
        self._job = job
        self._probe = session.supervisor.prober.control(job)
        self._smallest = 0
        self._kept: Reproducer | None = None
        self._log_so_far: list[str] = []
        self._logs: dict[int, list[str]] = {}  # what the server wrote during each trial that failed

    def on_trial(self, result: TrialResult, case: Case, how: Likeness) -> None:
        log = self._session.supervisor.control.log_tail()
        if result.failed:
            self._logs[result.start.trial] = log if result.start.fresh else lines_since(self._log_so_far, log)
        self._log_so_far = log
        self._progress.step(activity.candidate(result.start.trial, case, how, self._smallest))

    def on_starting_afresh(self) -> None:
        self._progress.note(activity.STARTING_AFRESH)

    def on_best(self, best: Best) -> None:
        fold = self._recorder.fold
        job = self._job
        quotes = quotes_in(best.proof, best.wanted)
        sighting = _as_wanted(best, quotes)
        self._smallest = len(best.case)
        # The lines of earlier trials are beside the point, and may quote prompts that have since been taken away.
        log = self._logs.get(best.proof.start.trial, best.proof.probe.aftermath.log_tail if best.proof.probe else [])
        failure = replace(sighting.failure, incident=_INCIDENT, at_s=None, log_tail=log[-LOG_LINES:])
        scene = _scene(best, failure.message)
        incident = describe_incident(fold.run, job, scene, failure, sighting.signatures, best.case[0].ceiling)
        bodies = [request.body or b"" for request in best.case]
        finding = best.finding
        words = describe_finding(finding)
        sought = sought_in([best.wanted, unquoted(sighting, quotes.masked_error)])
        self._kept = Reproducer(
            case=best.case,
            failure=failure,
            sought=sought,
            finding=words,
            repeats=best.repeats,
            log=log,
            probe=self._probe,
            patience_s=patience(job),
            trial_s=fold.trials[best.proof.start.trial].seconds,
            irrelevant=taken_away(self._original, best.case),
        )
        try:
            write_incident(fold.folder / _INCIDENT, incident, bodies, log, job.target.secrets)
        except OSError as error:
            raise disk_error(error, fold.folder) from None
        write_reproducer(fold.folder, fold, job, self._kept)
        if not fold.incidents:
            self._recorder.log(IncidentOpened(folder=_INCIDENT, trial=0, outcome=failure.outcome))
        counts = ShrunkCounts(requests=len(best.case), attempts=finding.attempts, reproduced=finding.reproduced)
        found = Conclusions(shrunk=counts, finding=words, failure=failure, minimal=finding.minimal, limit=finding.limit)
        self._recorder.log(Concluded(values=found))

    async def confirm(self) -> Ran | None:
        """Run the script of the case that is kept. None if there is none."""
        if not (kept := self._kept):
            return None
        ran = await confirm(self._session, self._job, self._recorder.fold.folder, kept)
        if ran.reproduced:
            self._recorder.log(Concluded(values=Conclusions(confirmed=True)))
        await leave_answering(self._session, self._job)
        return ran


def _as_wanted(best: Best, quotes: Quotes) -> Sighting:
    """The first request to fail may have failed in another way than the one that is sought."""
    sighting = best.proof.sighting
    assert sighting  # a proof is a trial that failed
    after = best.proof.probe.aftermath if best.proof.probe else Aftermath()
    for failure in chain([sighting.failure], (describe_failure(record, after) for _, record in best.proof.errors)):
        if unquoted(Sighting(failure), quotes.masked_error).shows(best.wanted):
            return sighting._replace(failure=failure)
    return sighting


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
