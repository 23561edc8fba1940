"""The one fold over the journal. The live view, the summary and every report read it.

Events and records are separate files, so nothing here may depend on how the two interleave.
"""

from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import msgspec
from fastdigest import TDigest

from loadgen.errors import UsageError
from loadgen.model import BLAMELESS, BLOCK, FAILURES, Json, Record
from loadgen.results import journal
from loadgen.results.signatures import Signatures
from loadgen.results.stats import Stats
from loadgen.results.timeline import Timeline
from loadgen.slo import parse_slo

WINDOWS = 48
BUSY_CPU = 0.9
BUSY_LAG_MS = 200
_VARIANTS = 200


class Rules:
    def __init__(self, settings: Json) -> None:
        self.max_error_rate: float = settings.get("max_error_rate") or 0.0
        self.max_decay: float = settings.get("max_decay", 1.0)
        self.slos = [parse_slo(text) for text in settings.get("slo") or ()]
        self._allow = [str(text).lower() for text in settings.get("allow") or ()]
        self._texts = [text for text in self._allow if text not in FAILURES]

    def allows(self, record: Record) -> bool:
        return record.outcome in self._allow or any(text in (record.error or "").lower() for text in self._texts)

    def counts(self, record: Record) -> bool:
        """Whether this record counts against the server."""
        return record.outcome not in BLAMELESS and not record.excuse and not self.allows(record)


class Tally:
    """One trial. A soak's stretches of load between outages add up to one."""

    def __init__(self) -> None:
        self.plan: Json = {}  # its first trial_start event
        self.end: Json | None = None
        self.probe: Json | None = None  # the first after it
        self.context: Json = {}  # the incident and the server's metrics at its first failure
        self.stats = Stats()
        self.first: dict[str, Record] = {}  # the first failure, allowed error, client error and each excuse
        self.first_s, self.last_s = float("inf"), 0.0
        self.lateness = TDigest(100)
        self.skipped: Counter[str] = Counter()
        self.lag_ms = self.cpu = self.busy_s = self.watched_s = 0.0

    @property
    def seconds(self) -> float:
        return max(0.0, self.last_s - self.first_s)

    @property
    def cpu_bound(self) -> bool:
        return self.busy_s >= 10 or self.busy_s >= max(2, self.watched_s / 2)

    @property
    def saturated(self) -> bool:
        return self.cpu_bound or self.lag_ms >= BUSY_LAG_MS


class Fold:
    def __init__(self, run: Json, folder: Path) -> None:
        self.run, self.folder = run, folder
        self.rules = Rules(run.get("settings") or {})
        self.trials: dict[int, Tally] = defaultdict(Tally)
        self.kinds: dict[str, Stats] = defaultdict(Stats)
        self.variants: dict[tuple[str, str], Counter[str]] = {}
        self.errors = Signatures()
        self.timeline = Timeline(0.125, 400)
        self.windows: Timeline | None = None
        self.content: dict[str, Json] = {}
        self.counts: Counter[str] = Counter()  # resent, clipped and preflight requests
        self.examples: dict[str, str] = {}  # of skipped rows
        self.warnings: list[str] = []
        self.preflight_failure: Json | None = None
        self.outages: list[Json] = []
        self.restarts: list[float] = []
        self.gaps: list[Json] = []
        self.incidents: list[Json] = []
        self.metrics: Json = {}
        self.findings: Json = {}  # what the experiment adds to the summary
        self.end: Json | None = None
        self.now_s = 0.0
        self.blocks = self.position = 0  # index blocks used, and the position after the furthest request

    def add_record(self, record: Record) -> None:
        rules, tally = self.rules, self.trials[record.trial]
        failed = good = False
        if record.outcome == "ok":
            good = bool(rules.slos) and all(slo.met_by(record) for slo in rules.slos if slo.statistic)
        elif record.outcome != "cancelled":
            failed = rules.counts(record)
            self.errors.add(record, failed)
            role = "failure" if failed else record.excuse or ("client" if record.outcome in BLAMELESS else "allowed")
            tally.first.setdefault(role, record)
        tally.stats.add(record, failed, good)
        self.kinds[record.kind].add(record, failed, good)
        self.timeline.add(record, failed, good)
        if self.windows:
            self.windows.add(record, failed, good)
        tally.first_s, tally.last_s = min(tally.first_s, record.start_s), max(tally.last_s, record.end_s)
        self.now_s = max(self.now_s, record.end_s)
        self.position = max(self.position, record.index % BLOCK + 1)
        if record.intended_s is not None and record.latency_ms is not None:
            tally.lateness.update(max(0.0, record.start_s - record.intended_s) * 1000)
        if record.resent or record.clipped:
            self.counts.update(resent=record.resent, clipped=record.clipped)
        if record.varied and ((key := (record.kind, record.varied)) in self.variants or len(self.variants) < _VARIANTS):
            self.variants.setdefault(key, Counter())[record.outcome] += 1
        if record.warning:
            name, _, example = record.warning.partition(": ")
            self.content.setdefault(name, {"count": 0, "example": example, "first_s": record.end_s})["count"] += 1

    def add_event(self, event: Json) -> None:
        at = event["t"]
        self.now_s = max(self.now_s, at)
        match event.get("event"):
            case "trial_start":
                self._start_trial(event)
            case "trial_end":
                self.trials[event["trial"]].end = event
            case "probe" if "trial" in event:
                self.trials[event["trial"]].probe = event
            case "failure":
                tally = self.trials[event["trial"]]
                tally.context = tally.context or event
            case "incident":
                self.incidents.append(
                    {key: event.get(key) for key in ("folder", "trial", "t", "outcome", "signature", "metrics")}
                )
            case "pulse":
                self._pulse(event)
            case "gaps":
                digest = TDigest.from_dict(event["digest"])
                self.trials[event["trial"]].stats.digests["itl_ms"].merge_inplace(digest)
                if self.windows:
                    self.windows.at(at).digests["itl_ms"].merge_inplace(digest)
            case "skipped":
                self.trials[event["trial"]].skipped[event["reason"]] += event["count"]
                self.examples.setdefault(event["reason"], event.get("detail", ""))
            case "metrics":
                self.metrics = event["values"]
                self.timeline.at(at).add_metrics(event["values"])
            case "preflight":
                self.counts["preflight"] += 1
            case "preflight_failed":
                self.preflight_failure = event | {"record": msgspec.convert(event["record"], Record)}
            case "warning" if event["text"] not in self.warnings:
                self.warnings.append(event["text"])
            case "restart":
                self.restarts.append(at)
            case "outage_start":
                self.outages.append({key: value for key, value in event.items() if key not in ("format", "event", "t")})
            case "outage_end" if self.outages:
                self.outages[-1]["end_s"] = at
            case "findings":
                self.findings |= event["values"]
            case "resume":
                self.gaps.append({"start_s": at, "length_s": event["gap_s"]})
                self.end = None
            case "end":
                self.end = event

    def _start_trial(self, event: Json) -> None:
        tally = self.trials[event["trial"]]
        tally.plan, tally.end, tally.probe = tally.plan or event, None, None
        self.blocks = max(self.blocks, event["first_index"] // BLOCK)
        if event["phase"] == "soak" and not self.windows:
            duration = self.run["settings"].get("duration")
            self.windows = Timeline(duration / WINDOWS if duration else 0.125, WINDOWS, event["t"], bool(duration))

    def _pulse(self, event: Json) -> None:
        tally, lag, seconds = self.trials[event["trial"]], event["lag_ms"], event["seconds"]
        busy = event["cpu"] >= BUSY_CPU and seconds >= 0.5
        tally.lag_ms = max(tally.lag_ms, lag)
        tally.cpu = max(tally.cpu, event["cpu"] if seconds >= 0.5 else 0)
        tally.busy_s += seconds * busy
        tally.watched_s += seconds
        for timeline in filter(None, (self.timeline, self.windows)):
            steps = int(min(seconds / timeline.width, 100)) + 1
            for bucket in {timeline.at(event["t"] - seconds * n / steps) for n in range(steps + 1)}:
                bucket.peak_lag_ms = max(bucket.peak_lag_ms, round(lag))
                bucket.busy_pulses += busy or lag >= BUSY_LAG_MS

    def totals(self) -> Stats:
        totals = Stats()
        for tally in self.trials.values():
            totals.merge(tally.stats)
        return totals


def load_fold(path: Path) -> Fold:
    """The fold of whatever is on disk."""
    folder = journal.find_run(path)
    run = journal.read_json(folder / journal.RUN, "a run")
    try:
        if not (isinstance(run["command"], str) and isinstance(run["settings"]["url"], str)):
            raise TypeError
        fold = Fold(run, folder)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UsageError(f"{folder / journal.RUN} is damaged.", "Copy it again from where it was made.") from None
    for event in journal.read_events(folder, fold.warnings):
        with suppress(KeyError, TypeError, ValueError):  # an event of a later version, or a damaged one
            fold.add_event(event)
    for record in journal.read_records(folder, fold.warnings):
        fold.add_record(record)
    return fold
