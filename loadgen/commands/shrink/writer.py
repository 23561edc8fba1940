"""Follows a shrink, and keeps its best case on disk, so that a run cut short still hands one over."""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from itertools import chain

from msgspec.structs import replace

from loadgen.commands.shrink.describe import describe_finding
from loadgen.error_text import Quotes
from loadgen.model.answers import Seen
from loadgen.model.endpoint import Job
from loadgen.model.events import Concluded, Conclusions, IncidentOpened
from loadgen.model.executor import TrialResult
from loadgen.model.failure import Aftermath, Occurrence, Witness
from loadgen.model.record import Record
from loadgen.model.request import PLAIN, Request
from loadgen.model.summary import ShrunkCounts
from loadgen.protocols.bodies import options_in
from loadgen.reduce.case import Case, shape
from loadgen.reduce.oracle import Likeness
from loadgen.reduce.quotes import quotes_in, unquoted
from loadgen.reduce.reducer import Best
from loadgen.report.failures import LOG_LINES, describe_failure, describe_incident
from loadgen.repro.case import Reproducer, lines_since, sought_in
from loadgen.repro.files import write_reproducer
from loadgen.server.probe import patience
from loadgen.session.confirm import Ran, confirm, leave_answering
from loadgen.session.session import Session
from loadgen.store.flight import Scene
from loadgen.store.folder import disk_error, incident_name
from loadgen.store.incidents import write_incident
from loadgen.units import plural

STARTING_AFRESH = "Earlier trials wore the server and misled the search. Starting again, on a fresh one each time."
_RESULTS = {"same": "fails", "other": "fails differently", "passed": "passes"}


# What a shrink took away without losing the failure.


def taken_away(original: Sequence[Request], final: Sequence[Request]) -> tuple[str, ...]:
    phrases = []
    if len(final) < len(original):
        phrases.append(f"{len(original) - len(final):,} of the {len(original):,} requests that first showed it")
    if all(request.kind == PLAIN for request in final):
        phrases.append("the words of the prompts")
    if (now := _longest_prompt(final)) < (before := _longest_prompt(original)):
        phrases.append(f"long prompts: the longest had {before:,} tokens, and now has {now:,}")
    if 0 < (now := _longest_answer(final)) < (before := _longest_answer(original)):
        phrases.append(f"long answers: the highest limit was {before:,} tokens, and is now {now:,}")
    if fields := sorted(_fields(original) - _fields(final)):
        phrases.append(f"the field{'s' if len(fields) > 1 else ''} {', '.join(fields)}")
    if _hang_up(original) and not _hang_up(final):
        phrases.append("clients that hang up")
    if len(final) > 1 and any(request.at for request in original) and not any(request.at for request in final):
        phrases.append("the gaps between the requests")
    return tuple(phrases)


def _longest_prompt(case: Sequence[Request]) -> int:
    return max(request.input_tokens for request in case)


def _longest_answer(case: Sequence[Request]) -> int:
    return max(request.answer_tokens for request in case)


def _fields(case: Sequence[Request]) -> set[str]:
    return {name for request in case for name in options_in(request.body)}


def _hang_up(case: Sequence[Request]) -> bool:
    return any(request.hang_up_tokens is not None for request in case)


# Follows a shrink, and keeps its best case on disk, so that a run cut short still hands one over.


_INCIDENT = incident_name(1)


class ShrinkWriter:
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
        self._progress.step(candidate(result.start.trial, case, how, self._smallest))

    def on_starting_afresh(self) -> None:
        self._progress.note(STARTING_AFRESH)

    def on_best(self, best: Best) -> None:
        state = self._recorder.state
        job = self._job
        quotes = quotes_in(best.proof, best.wanted)
        sighting = _as_wanted(best, quotes)
        self._smallest = len(best.case)
        # The lines of earlier trials are beside the point, and may quote prompts that have since been taken away.
        log = self._logs.get(best.proof.start.trial, best.proof.probe.aftermath.log_tail if best.proof.probe else [])
        failure = replace(sighting.failure, incident=_INCIDENT, at_s=None, log_tail=log[-LOG_LINES:])
        scene = _scene(best, failure.message)
        incident = describe_incident(state.run, job, scene, failure, sighting.error_words, best.case[0].ceiling)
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
            trial_s=state.trials[best.proof.start.trial].seconds,
            irrelevant=taken_away(self._original, best.case),
        )
        try:
            write_incident(state.folder / _INCIDENT, incident, bodies, log, job.target.secrets)
        except OSError as error:
            raise disk_error(error, state.folder) from None
        write_reproducer(state.folder, state, job, self._kept)
        if not state.incidents:
            self._recorder.log(IncidentOpened(folder=_INCIDENT, trial=0, outcome=failure.outcome))
        counts = ShrunkCounts(requests=len(best.case), attempts=finding.attempts, reproduced=finding.reproduced)
        found = Conclusions(shrunk=counts, finding=words, failure=failure, minimal=finding.minimal, limit=finding.limit)
        self._recorder.log(Concluded(values=found))

    async def confirm(self) -> Ran | None:
        """Run the script of the case that is kept. None if there is none."""
        if not (kept := self._kept):
            return None
        ran = await confirm(self._session, self._job, self._recorder.state.folder, kept)
        if ran.reproduced:
            self._recorder.log(Concluded(values=Conclusions(confirmed=True)))
        await leave_answering(self._session, self._job)
        return ran


def _as_wanted(best: Best, quotes: Quotes) -> Occurrence:
    """The first request to fail may have failed in another way than the one that is sought."""
    sighting = best.proof.sighting
    assert sighting  # a proof is a trial that failed
    after = best.proof.probe.aftermath if best.proof.probe else Aftermath()
    for failure in chain([sighting.failure], (describe_failure(record, after) for _, record in best.proof.errors)):
        if unquoted(Occurrence(failure), quotes.masked_error).reproduces(best.wanted):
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


def candidate(trial: int, case: tuple[Request, ...], result: str, smallest: int) -> str:
    prompts = sum(request.input_tokens for request in case)
    answers = sum(request.answer_tokens for request in case)
    how = ", one at a time" if case[0].ceiling == 1 else ""
    best = f"; smallest so far: {smallest}" if smallest else ""
    return (
        f"trial {trial}: {plural(len(case), 'request')} ({prompts:,} in, {answers:,} out{how}) {_RESULTS[result]}{best}"
    )
