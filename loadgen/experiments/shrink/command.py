"""The reduction on a real server, with the best case so far always on disk."""

from collections.abc import Hashable
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from loadgen.errors import Inconclusive, UsageError
from loadgen.experiments.recording import Recording, Script, read_recording
from loadgen.experiments.replay import attempt, join
from loadgen.experiments.rig import Rig
from loadgen.experiments.sameness import Failure
from loadgen.experiments.shrink.edits import Editor
from loadgen.experiments.shrink.finding import finding, limit_of
from loadgen.experiments.shrink.oracle import Case, Oracle
from loadgen.experiments.shrink.reduce import FIRST_TRIES, Reducer, Reduction
from loadgen.experiments.shrink.search import tidy
from loadgen.model import Request, Source, Trial
from loadgen.protocols.encode import encode
from loadgen.report.reproducer import write_reproducer
from loadgen.results import journal
from loadgen.results.incident import Seen, write_incident
from loadgen.settings import Settings
from loadgen.units import plural

MOST_REQUESTS = 20_000
_INCIDENT = "incidents/001"


def read_failure(settings: Settings) -> Recording:
    recording = read_recording(Path(settings.source or "").expanduser(), settings, prefer_incident=True)
    if not recording.failure:
        raise UsageError(f"{settings.source} holds no failure to shrink.", "Give a run that failed, or an incident.")
    if recording.failure.family == "slo":
        raise UsageError("An SLO miss belongs to the whole load, so it cannot be shrunk.", "Use `loadgen replay`.")
    if recording.count > MOST_REQUESTS:
        hint = "Shrink one of its incidents, or send it whole with `loadgen replay`."
        raise UsageError(f"shrink takes up to {MOST_REQUESTS:,} requests; this run has {recording.count:,}.", hint)
    # One request among many that fails the same way is a reproduction, whatever the rate.
    recording.judging = {k: v for k, v in recording.judging.items() if k not in ("max_error_rate", "slo")}
    return recording


class _Shrink:
    def __init__(self, rig: Rig, recording: Recording) -> None:
        assert recording.failure
        self._rig, self._wanted = rig, recording.failure
        self._editor = Editor(rig.job.dialect, rig.job.calibration, rig.job.seed)
        self.oracle = Oracle(self._send, self._editor.shape)
        self.reducer = Reducer(self.oracle, self._editor, self._save)
        self.fresh = not recording.incident  # restart before every trial, because history matters
        self.other: Failure | None = None
        self._seen: dict[Hashable, tuple[Failure, list[Seen], list[str]]] = {}

    async def _send(self, case: Case) -> bool | None:
        rig = self._rig
        if (number := len(rig.fold.trials) + 1) > rig.settings.max_trials:
            raise Inconclusive(f"Stopped after {plural(number - 1, 'trial')}.", "Raise --max-trials.", "max_trials")
        seen = await attempt(
            rig, Trial(phase="shrink", requests=len(case), max_in_flight=len(case)), Script(case), self.fresh
        )
        same = seen and self._wanted.matches(seen)
        if seen and same:
            # From here on, also hold a crash to the exit and last words that it has on this server.
            known = {key: value for key, value in self._wanted.details.items() if value}
            self._wanted = self._wanted._replace(details=seen.details | known)
            self._seen[self.oracle.key(case)] = (
                seen,
                rig.recorder.flight.ended(),
                (rig.fold.trials[number].probe or {}).get("log_tail") or [],
            )
        elif seen:
            self.other = seen
        result = "fails" if same else "fails differently" if seen else "passes"
        tokens = f"{sum(r.input_tokens for r in case):,} in, {sum(r.output_tokens or 0 for r in case):,} out"
        tokens += ", one at a time" if case[0].ceiling == 1 else ""
        best = f"; smallest so far: {len(self.reducer.state.case)}" if self.reducer.state.case else ""
        rig.progress.step(f"trial {number}: {plural(len(case), 'request')} ({tokens}) {result}{best}")
        return bool(same) if same or not seen else None

    def _save(self, state: Reduction) -> None:
        rig, case = self._rig, state.case
        if not (known := self._seen.get(self.oracle.key(case))):
            return
        failure, ended, log = known
        unused = sorted(ended, key=lambda seen: seen.start_s)
        requests = []
        for request in case:  # pair each with the record of an equal request from the trial that failed
            twin = next(
                (
                    seen
                    for seen in unused
                    if self._editor.shape(replace(seen.request, hang_up_s=request.hang_up_s))
                    == self._editor.shape(request)
                ),
                None,
            )
            unused = [seen for seen in unused if seen is not twin]
            role = "failed" if twin and twin.record and twin.record.error == failure.details["message"] else "overlap"
            requests.append((Seen(request, request.at, twin.record if twin else None), role))
        details = failure.details | {"incident": _INCIDENT, "at_s": None}
        incident = rig.evidence.describe(requests, details, set(failure.signatures), case[0].ceiling)
        shrunk = {"requests": len(case), "attempts": state.score.attempts, "reproduced": state.score.reproduced}
        words = finding(state, self._editor)
        try:
            write_incident(
                rig.fold.folder / _INCIDENT, incident, [r.body or b"" for r in case], log, rig.job.target.secrets
            )
            write_reproducer(rig.fold, rig.job, case, failure.family, details, words, self.oracle.repeats, log)
        except OSError as error:
            raise journal.disk_error(error, rig.fold.folder) from None
        if not rig.fold.incidents:
            rig.log("incident", folder=_INCIDENT, trial=0, outcome=details["outcome"])
        shrunk_more = {"minimal": state.finished, "limit": limit_of(state, self._editor)}
        rig.log("findings", values={"shrunk": shrunk, "finding": words, "failure": details, **shrunk_more})


def _case(rig: Rig, source: Source) -> Case:
    requests = (item for item in source.requests(0, 0, 1) if isinstance(item, Request))
    encoded = (encode(request, rig.job.dialect) for request in islice(requests, MOST_REQUESTS))
    return tidy(replace(request, index=place) for place, request in enumerate(encoded))


async def shrink(rig: Rig, recording: Recording) -> str:
    rig.evidence.enabled = False
    rig.log("findings", values={"shrunk": {"requests": recording.count, "attempts": 0, "reproduced": 0}})
    case = _case(rig, await join(rig, recording, mend=True))
    job, failed, in_flight = _Shrink(rig, recording), None, list[Request]()
    if incident := recording.incident:
        moment = incident.failure.get("offset_s")
        for entry, request in zip(incident.requests, case, strict=True):
            failed = request if entry.role == "failed" else failed
            end = entry.offset_s + (entry.latency_ms or 1e12) / 1000
            if isinstance(moment, int | float) and entry.offset_s <= moment + 0.005 <= end + 0.025:
                in_flight.append(request)
    if incident and not incident.concurrency:  # an open loop: hold it to what it had in flight
        case = tidy(
            replace(request, ceiling=max(len(in_flight), incident.failure.get("in_flight") or 1)) for request in case
        )
    if not await job.reducer.reproduces(case):
        rig.log("findings", values={"shrunk": {"requests": len(case), "attempts": FIRST_TRIES, "reproduced": 0}})
        raise _not_reproduced(job, recording)
    if not await job.reducer.reduce(case, failed, tuple(in_flight)) and rig.may_restart and not job.fresh:
        rig.progress.note(
            "Earlier trials wore the server and misled the search. Starting again, on a fresh one each time."
        )
        job.fresh = True
        job.oracle.forget()
        if await job.reducer.reproduces(case):
            await job.reducer.reduce(case)
    if not job.reducer.state.score.reproduced:
        raise _not_reproduced(job, recording)
    return "shrunk"


def _not_reproduced(job: _Shrink, recording: Recording) -> Inconclusive:
    message = "Could not reproduce the failure."
    if job.other:
        message += f" The server failed in a different way: {job.other.details['message']}"
    hint = "It may be fixed, or rare. `loadgen replay --attempts 100` tries longer."
    if recording.incident:
        hint += " If it depends on history, replay the whole run."
    return Inconclusive(message, hint, "not_reproduced")
