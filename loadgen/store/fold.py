"""The one fold over the journal. The live view, the summary and every report read it.

Events and records are separate files, so nothing here may depend on how the two interleave.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from fastdigest import TDigest
from msgspec import UNSET
from msgspec.structs import asdict, replace

from loadgen.model import events
from loadgen.model.format import Metrics
from loadgen.model.record import LONG_STREAM, Record
from loadgen.model.request import BLOCK, CANARY
from loadgen.model.run import Asked, Run
from loadgen.model.summary import Gap
from loadgen.model.trial import PAUSED, SINGLE
from loadgen.store import journal
from loadgen.store.files import damaged, read_json
from loadgen.store.folder import RUN, find_run
from loadgen.store.groups import Groups
from loadgen.store.hunt import HuntLog
from loadgen.store.rules import Rules
from loadgen.store.samples import Samples
from loadgen.store.stats import Stats
from loadgen.store.tally import Tally
from loadgen.store.timeline import Timeline
from loadgen.workload.prompts import FILLER

WINDOWS = 48  # ten minutes each, in a night of eight hours
_FINEST_S = 0.125  # a timeline's buckets start this wide, and double
_BUCKETS = 400  # more than a chart can show
_PREFLIGHT_KEPT = 50  # the last ones: a server that is loading is asked many times
_SPARE_POSITIONS = 8  # for what an open loop had built and not yet sent


@dataclass
class OutageSpan:
    start: events.OutageStart
    end_s: float | None = None


class Fold:
    def __init__(self, run: Run, folder: Path) -> None:
        self.run = run
        self.folder = folder
        self.asked = msgspec.convert(run.settings, Asked)
        self.rules = Rules(self.asked.max_error_rate, self.asked.allow, self.asked.slo, self.asked.max_decay)
        self.trials: dict[int, Tally] = {}
        self.kinds: dict[str, Stats] = defaultdict(Stats)
        self.groups = Groups()
        self.probe_groups = Groups()
        self.suspects: Counter[str] = Counter()  # ok answers of the workload, by the check that suspected them
        self.answers = 0  # the ok answers of the workload that are long enough to judge
        self.samples = Samples()
        self.timeline = Timeline(_FINEST_S, _BUCKETS)
        self.windows: Timeline | None = None
        self.preflight_requests = 0
        self.preflight_records: deque[Record] = deque(maxlen=_PREFLIGHT_KEPT)
        self.preflight_failure: events.PreflightFailed | None = None
        self.resent = 0
        self.clipped = 0
        self.skip_examples: dict[str, str] = {}
        self.notices: list[str] = []
        self.habits: dict[str, set[str]] = defaultdict(set)  # by check, the kinds that are wrong alone too
        self.not_repeated: set[str] = set()  # checks whose suspects were fine when they were sent again
        self.checks_off: dict[str, str] = {}
        self.damage: journal.Damage = {}
        self.outages: list[OutageSpan] = []
        self.restarts: list[float] = []
        self.gaps: list[Gap] = []
        self.incidents: list[events.IncidentOpened] = []
        self.metrics: Metrics = {}
        self.conclusions = events.Conclusions()
        self.hunt = HuntLog()
        self.end: events.End | None = None
        self.now_s = 0.0
        self.blocks = 0  # index blocks used
        self.position = 0  # the one after the furthest request's

    @property
    def tallies(self) -> list[Tally]:
        return [self.trials[number] for number in sorted(self.trials)]

    @property
    def standing(self) -> list[Tally]:
        """Without those that loadgen was too slow for, and has sent again."""
        return [tally for tally in self.tallies if not tally.superseded]

    @property
    def ongoing_outage(self) -> bool:
        return bool(self.outages) and self.outages[-1].end_s is None

    @property
    def measured(self) -> list[Tally]:
        """What the totals are of. A ramp's hold all that it sent, and a run's only its last attempt."""
        return [tally for tally in self.tallies if not (tally.superseded and tally.phase == SINGLE)]

    def totals(self) -> Stats:
        totals = Stats()
        for tally in self.measured:
            totals.merge(tally.stats)
        return totals

    def unsent_position(self) -> int:
        """The first that no request has had. A kill leaves those that were in flight out of the journal."""
        killed = [tally for tally in self.trials.values() if not tally.end]
        if not killed:
            return self.position
        last = killed[-1]
        return self.position + (last.start.concurrency or 2 * last.stats.peak_in_flight + _SPARE_POSITIONS)

    def add_record(self, record: Record) -> None:
        tally = self._tally(record.trial)
        if tally.start.repeats and tally.phase == SINGLE and not tally.stats.requests:
            self.kinds.clear()
        failed = good = False
        if record.outcome == "ok":
            good = self.rules.is_good(record)
            if record.kind != CANARY:
                self._add_answer(record)
        elif record.outcome != "cancelled":
            failed = self.rules.counts(record)
            self.groups.add_error(record, failed)
            tally.add_error(record, failed)
        tally.add(record, failed, good)
        self.kinds[record.kind].add(record, failed, good)
        self.samples.add(record, failed)
        self.timeline.add(record, failed, good)
        if self.windows:
            self.windows.add(record, failed, good)
        if record.varied:
            self.groups.add_variant(record.kind, record.varied, record.outcome)
        if record.warning:
            self.groups.add_warning(record.warning)
        self.resent += record.resent
        self.clipped += record.clipped
        self.now_s = max(self.now_s, record.end_s)
        self.position = max(self.position, record.index % BLOCK + 1)

    def _add_answer(self, record: Record) -> None:
        if record.finish_reason == "length" and (record.asked_output_tokens or LONG_STREAM) < LONG_STREAM:
            return  # its few tokens may be white space, or a tag that the server hides
        self.answers += 1
        # A healthy model may go on with the filler of a shrunk prompt.
        if record.warning and not record.warning.endswith(FILLER * 3):
            self.suspects[record.warning.partition(":")[0]] += 1

    def add_event(self, event: events.Event | journal.UnknownEvent) -> None:
        self.now_s = max(self.now_s, event.t)
        if take := _TAKERS.get(type(event)):
            take(self, event)

    def _tally(self, number: int) -> Tally:
        if number not in self.trials:  # its start was lost, in a damaged line
            self.trials[number] = Tally(events.TrialStart(trial=number, phase="", first_index=0))
        return self.trials[number]

    def _preflight(self, event: events.Preflight) -> None:
        self.preflight_requests += 1
        self.preflight_records.append(event.record)
        if event.record.warning:
            self.habits[event.record.warning.partition(":")[0]].add(event.record.kind)

    def _inquest(self, event: events.Inquest) -> None:
        if event.ruling == "habit":
            self.habits[event.check].update(event.kinds)
        elif event.ruling == "not_repeated":
            self.not_repeated.add(event.check)

    def _check_off(self, event: events.CheckOff) -> None:
        self.checks_off[event.check] = event.why

    def _preflight_failed(self, event: events.PreflightFailed) -> None:
        self.preflight_failure = event

    def _trial_start(self, event: events.TrialStart) -> None:
        tally = self.trials.setdefault(event.trial, Tally(event))
        if tally.end and tally.end.stopped == PAUSED:
            tally.pauses.append((tally.end.t, event.t))
        if event.repeats in self.trials:
            self.trials[event.repeats].superseded = True
        tally.end = None
        tally.probe = None
        self.blocks = max(self.blocks, event.first_index // BLOCK)
        if tally.phase.windowed and not self.windows:
            duration = self.asked.duration
            width = duration / WINDOWS if duration else _FINEST_S
            self.windows = Timeline(width, WINDOWS, event.t, fixed=bool(duration))

    def _trial_end(self, event: events.TrialEnd) -> None:
        self._tally(event.trial).end = event

    def _probe(self, event: events.Probe) -> None:
        if event.trial is not UNSET:
            self._tally(event.trial).probe = event

    def _first_failure(self, event: events.FirstFailure) -> None:
        tally = self._tally(event.trial)
        tally.onset = tally.onset or event

    def _incident(self, event: events.IncidentOpened) -> None:
        self.incidents.append(event)

    def _pulse(self, event: events.ClientPulse) -> None:
        self._tally(event.trial).add_pulse(event)
        self.timeline.add_pulse(event)
        if self.windows:
            self.windows.add_pulse(event)

    def _token_gaps(self, event: events.TokenGaps) -> None:
        with suppress(KeyError, TypeError, ValueError):  # a damaged digest costs only its own gaps
            digest = TDigest.from_dict(event.digest)
            self._tally(event.trial).stats.itl.merge_inplace(digest)
            if self.windows:
                self.windows.at(event.t).itl.merge_inplace(digest)

    def _skips(self, event: events.Skips) -> None:
        self._tally(event.trial).skipped[event.reason] += event.count
        self.skip_examples.setdefault(event.reason, event.detail)

    def _scrape(self, event: events.Scrape) -> None:
        self.metrics = event.values
        self.timeline.at(event.t).add_metrics(event.values)

    def _notice(self, event: events.Notice) -> None:
        if event.text not in self.notices:
            self.notices.append(event.text)

    def _restart(self, event: events.Restart) -> None:
        self.restarts.append(event.t)

    def _outage_start(self, event: events.OutageStart) -> None:
        self.outages.append(OutageSpan(event))

    def _outage_end(self, event: events.OutageEnd) -> None:
        if self.outages:
            self.outages[-1].end_s = event.t

    def _concluded(self, event: events.Concluded) -> None:
        news = {name: value for name, value in asdict(event.values).items() if value is not UNSET}
        self.conclusions = replace(self.conclusions, **news)

    def _hunted(self, event: events.Hunted) -> None:
        self.hunt.add_progress(event)
        for group in event.errors:
            self.groups.add_group(group)

    def _resumed(self, event: events.Resumed) -> None:
        self.gaps.append(Gap(event.t, event.gap_s))
        self.end = None

    def _end(self, event: events.End) -> None:
        self.end = event
        self.hunt.add_end()


# The other events are only for people who read the journal.
_TAKERS: dict[type, Callable[[Fold, Any], None]] = {
    events.Preflight: Fold._preflight,
    events.PreflightFailed: Fold._preflight_failed,
    events.TrialStart: Fold._trial_start,
    events.TrialEnd: Fold._trial_end,
    events.Probe: Fold._probe,
    events.ProbeFailed: lambda fold, event: fold.probe_groups.add_error(event.record, counted=False),
    events.FirstFailure: Fold._first_failure,
    events.IncidentOpened: Fold._incident,
    events.ClientPulse: Fold._pulse,
    events.TokenGaps: Fold._token_gaps,
    events.Skips: Fold._skips,
    events.Scrape: Fold._scrape,
    events.Notice: Fold._notice,
    events.Inquest: Fold._inquest,
    events.CheckOff: Fold._check_off,
    events.Restart: Fold._restart,
    events.OutageStart: Fold._outage_start,
    events.OutageEnd: Fold._outage_end,
    events.Concluded: Fold._concluded,
    events.Surveyed: lambda fold, event: fold.hunt.add_survey(event),
    events.Hunted: Fold._hunted,
    events.Found: lambda fold, event: fold.hunt.add_finding(event),
    events.Suspected: lambda fold, event: fold.hunt.add_suspect(event),
    events.Withdrawn: lambda fold, event: fold.hunt.drop_suspect(event),
    events.Rechecked: lambda fold, event: fold.hunt.add_known(event),
    events.Announced: lambda fold, event: fold.hunt.announced.add(event.finding),
    events.Resumed: Fold._resumed,
    events.End: Fold._end,
}


def load_fold(path: Path) -> Fold:
    """The fold of whatever is on disk."""
    folder = find_run(path.expanduser())
    run = read_json(folder / RUN, Run, "a run")
    try:
        fold = Fold(run, folder)
    except (msgspec.ValidationError, ValueError) as error:
        raise damaged(folder / RUN, error) from None
    for event in journal.read_events(folder, fold.damage):
        fold.add_event(event)
    for record in journal.read_records(folder, fold.damage):
        fold.add_record(record)
    return fold
