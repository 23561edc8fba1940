"""An incident or a whole run, as requests to send again."""

import json
import math
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec
from msgspec.structs import replace

from loadgen.errors import UsageError
from loadgen.experiments.evidence import JUDGING
from loadgen.experiments.plan import stored_plan
from loadgen.experiments.preflight import stored_learning
from loadgen.experiments.sameness import Failure, failure_of
from loadgen.model import BLOCK, Calibration, Dialect, Json, Request, Source
from loadgen.results import journal
from loadgen.results.fold import load_fold
from loadgen.results.incident import MANIFEST, Incident, read_incident
from loadgen.results.summary import summarize
from loadgen.settings import Settings, settings_of_run


@dataclass
class Recording:
    dialect: Dialect
    calibration: Calibration
    seed: int
    judging: Json
    failure: Failure | None
    source: Source
    count: int
    longest: int  # tokens in one request, with its answer
    incident: Incident | None = None


@dataclass(frozen=True)
class Script:
    """Requests that carry their own bodies and times."""

    calls: tuple[Request, ...]

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request]:
        return (replace(call, index=first + n) for n, call in list(enumerate(self.calls))[part::parts])


@dataclass(frozen=True)
class _Stretch:
    """What the journal keeps of one trial_start: by position, when each request left and its last turn."""

    first_index: int
    ceiling: int | None
    starts: "array[float]"
    turns: "array[int]"


@dataclass(frozen=True)
class _Rebuilt:
    """A run's requests are a function of its workload, seed and indexes, so the journal needs no bodies."""

    workload: Source
    stretches: list[_Stretch]
    overrun: int  # further requests after the last, at the same pace

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request]:
        for stretch in self.stretches:
            made = (item for item in self.workload.requests(stretch.first_index, 0, 1) if isinstance(item, Request))
            for start, turns, request in zip(stretch.starts, stretch.turns, made, strict=False):
                if start < math.inf:
                    yield replace(request, at=start, ceiling=stretch.ceiling, follow_ups=request.follow_ups[:turns])
        end = max(start for start in stretch.starts if start < math.inf)
        gap = (end - min(stretch.starts)) / len(stretch.starts)
        for n, request in enumerate(islice(made, self.overrun), 1):
            yield replace(request, at=end + n * gap, ceiling=stretch.ceiling)


@dataclass(frozen=True)
class Retimed:
    """Starts at zero, plays `speed` times faster, caps idle gaps, and can ask for another model."""

    source: Source
    speed: float = 1.0
    max_gap: float = math.inf
    rename: tuple[str | None, str | None] = (None, None)

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request]:
        at, latest = 0.0, None
        for request in self.source.requests(first, 0, 1):
            if isinstance(request, Request):
                at += 0.0 if latest is None else min(max(0.0, request.at - latest) / self.speed, self.max_gap)
                latest = max(request.at, latest or 0.0)
                yield self._renamed(replace(request, at=at))

    def _renamed(self, request: Request) -> Request:
        old, new = self.rename
        if old == new or not request.body or (fields := json.loads(request.body)).get("model", 0) != old:
            return request
        return replace(request, body=msgspec.json.encode(fields | {"model": new}))


def is_recording(path: Path) -> bool:
    return (
        path.is_dir()
        or path.name in (MANIFEST, journal.RUN)
        or (path.name in (journal.SUMMARY, journal.REQUESTS) and (path.parent / journal.RUN).exists())
    )


def read_recording(path: Path, settings: Settings, prefer_incident: bool = False) -> Recording:
    recording = _read(path, settings, prefer_incident)
    if recording.failure and recording.failure.family == "decay":
        raise UsageError(f"{path} failed by slowing down, which only a soak can judge.", "Run the soak again.")
    return recording


def _read(path: Path, settings: Settings, prefer_incident: bool) -> Recording:
    folder = path.parent if path.is_file() else path
    if (folder / MANIFEST).exists():
        return _from_incident(folder)
    if not (folder / journal.RUN).exists():
        hint = "Give a run's folder, or one of its incidents: RUN/incidents/001."
        raise UsageError(f"{path} is neither an incident nor a run.", hint)
    fold = load_fold(folder)
    failure = summarize(fold)["failure"]
    named = str((failure or {}).get("incident"))
    own = folder / named if re.fullmatch(r"incidents/\d+", named) else None
    # Preflight's requests are not in the journal, and a shrunk or replayed run has no workload.
    rebuildable = fold.run.get("workload") and fold.trials
    if own and (not rebuildable or (prefer_incident and failure["depends_on"] != "history")):
        return _from_incident(own)
    dialect, calibration = stored_learning(fold.run, folder)
    seed = fold.run["seed"]
    plan = stored_plan(settings_of_run(fold.run, settings.url), fold.run, folder)
    stretches, longest = _stretches(folder)
    if not (count := sum(start < math.inf for stretch in stretches for start in stretch.starts)):
        raise UsageError(f"{folder} holds no request to send again.", "Start a new run.")
    # Preflight wore the server too, and wear varies. A replay that stopped where the run did could just miss it.
    overrun = fold.counts["preflight"] + count // 10 if failure and failure["reason"] != "slo" else 0
    source = _Rebuilt(plan.workload(seed, calibration, tuple(fold.run.get("models") or ())), stretches, overrun)
    judging = {name: fold.run["settings"][name] for name in JUDGING if name in fold.run["given"]}
    judging["check_content"] = bool(fold.run.get("check_content"))
    return Recording(
        dialect, calibration, seed, judging, failure and failure_of(failure), source, count + overrun, longest
    )


def _from_incident(folder: Path) -> Recording:
    incident, requests = read_incident(folder)
    judging = {name: value for name, value in incident.judging.items() if name in JUDGING}
    failure = failure_of(incident.failure, incident.signatures)
    longest = max(request.input_tokens + (request.output_tokens or 0) for request in requests)
    learned = incident.dialect, incident.calibration, incident.seed
    return Recording(*learned, judging, failure, Script(tuple(requests)), len(requests), longest, incident)


def _stretches(folder: Path) -> tuple[list[_Stretch], int]:
    """Those that sent anything, and the tokens in the longest request."""
    longest = 0
    found = {
        event["first_index"] // BLOCK: _Stretch(event["first_index"], event.get("concurrency"), array("d"), array("H"))
        for event in journal.read_events(folder)
        if event.get("event") == "trial_start" and isinstance(event.get("first_index"), int)
    }
    for record in journal.read_records(folder):
        if (stretch := found.get(record.index // BLOCK)) and (place := record.index - stretch.first_index) >= 0:
            if (missing := place + 1 - len(stretch.starts)) > 10**6:
                continue  # no run skips that many, so the line is damaged
            stretch.starts.extend([math.inf] * missing)
            stretch.turns.extend([0] * missing)
            stretch.starts[place] = min(stretch.starts[place], record.start_s)
            stretch.turns[place] = max(stretch.turns[place], min(record.turn, 1000))
            longest = max(longest, record.asked_input_tokens + (record.asked_output_tokens or 0))
    return [stretch for stretch in found.values() if stretch.starts], longest
