"""Whether a trial passed."""

from msgspec.structs import replace

from loadgen.errors import StopReason
from loadgen.model.judgement import (
    Detail,
    Excused,
    HeldBack,
    Judgement,
    KeptWaiting,
    Late,
    LevelNotReached,
    NoOkRequest,
    Unanswered,
)
from loadgen.model.record import BROKEN, SILENT, Record
from loadgen.model.summary import Outage
from loadgen.store.rules import Rules
from loadgen.store.state import RunState
from loadgen.store.stats import figure
from loadgen.store.trial import TrialStats
from loadgen.verdict.slos import beyond_chance, judge_slos

# Where some errors are tolerated, a crash or a hang takes the blame from those that came before it.


_SIGNS = {"down": BROKEN, "hung": SILENT}  # how a request shows each state of the server


def blamed_request(trial_stats: TrialStats, rules: Rules) -> Record | None:
    """The first that failed the trial. None if only the probe showed what became of the server."""
    if trial_stats.first_failure and not rules.max_error_rate:
        return trial_stats.first_failure
    if trial_stats.probe and trial_stats.probe.failed:
        return _fatal_request(trial_stats, trial_stats.probe.state, trial_stats.probe.outcome)
    return trial_stats.first_failure


def _fatal_request(trial_stats: TrialStats, state: str, probe_outcome: str | None) -> Record | None:
    """A tolerated error can come just before the end by luck. So the request must look like the end, or be new."""
    last = trial_stats.survival.last_errors
    signs = _SIGNS.get(state, {probe_outcome})
    new = [record for kind, record in last.items() if kind not in trial_stats.survival.survived]
    alike = [record for record in (*new, *last.values()) if record.outcome in signs]
    return next(iter(alike or new), None)


def is_tipped_by_outage(state: RunState, failure: Judgement, outages: list[Outage]) -> bool:
    """Whether it blames an error from before the first outage, up to which the errors were within their rate."""
    if not (outages and failure.record and state.rules.max_error_rate and state.windows):
        return False
    start_s = outages[0].start_s
    windows = state.windows
    before = [window for place, window in enumerate(windows.buckets) if windows.start_of(place + 1) <= start_s]
    rate = state.rules.max_error_rate
    if any(beyond_chance(window.failures, window.judged, rate) for window in before):
        return False
    failures = sum(window.failures for window in before)
    judged = sum(window.judged for window in before)
    return failure.record.onset_s < start_s and failures <= rate * judged


def crash_incident(state: RunState, trial_stats: TrialStats, judgement: Judgement, outages: list[Outage]) -> str | None:
    """The folder of the last incident before the server was lost, if tolerated errors may have had earlier ones."""
    if not state.rules.max_error_rate:
        return None
    if outages:
        began_s = judgement.record.onset_s if judgement.record else judgement.at_s
        if began_s is None or began_s < outages[0].start_s:
            return None
        until_s = outages[0].end_s
    elif trial_stats.probe and trial_stats.probe.failed:
        until_s = state.now_s
    else:
        return None
    own = [
        incident for incident in state.incidents if incident.trial == trial_stats.start.trial and incident.t <= until_s
    ]
    return own[-1].folder if own else None


# Whether a trial passed.


_LATE_MS = 250  # later than this, bursts are smoothed out and the server gets an easier load
_ROUNDING = 1e-9  # one failure in ten must be within 10%
_EXCUSES = {"client": StopReason.CLIENT_ERROR, "quota": StopReason.QUOTA}


def failure_is_certain(trial_stats: TrialStats, rules: Rules) -> bool:
    """No requests still to come could bring the error rate back within bounds."""
    stats = trial_stats.stats
    if not rules.max_error_rate or not stats.failures:
        return bool(stats.failures)
    if trial_stats.start.requests and not trial_stats.start.whole_conversations:
        return stats.failures > rules.max_error_rate * trial_stats.start.requests
    return beyond_chance(stats.failures, stats.judged, rules.max_error_rate)


def judge(trial_stats: TrialStats, rules: Rules) -> Judgement:
    """The first rule that applies decides. A failure that was seen stands, whatever else is in doubt."""
    return (
        _failure(trial_stats, rules)
        or _excuse(trial_stats)
        or _cut_short(trial_stats)
        or _no_ok_request(trial_stats)
        or judge_slos(trial_stats, rules)
        or _unanswered(trial_stats, rules)
        or _undelivered(trial_stats)
        or _unprobed(trial_stats)
        or Judgement("passed")
    )


def _inconclusive(reason: str, detail: Detail) -> Judgement:
    return Judgement("inconclusive", reason, detail)


def _failure(trial_stats: TrialStats, rules: Rules) -> Judgement | None:
    stats = trial_stats.stats
    too_many = stats.failures > rules.max_error_rate * stats.judged + _ROUNDING
    if too_many and (not _cut_short(trial_stats) or failure_is_certain(trial_stats, rules)):
        record = blamed_request(trial_stats, rules)
        return Judgement("failed", "errors" if record else "probe", record=record)
    if trial_stats.probe and trial_stats.probe.failed:
        return Judgement("failed", "probe", record=blamed_request(trial_stats, rules))
    return None


def _excuse(trial_stats: TrialStats) -> Judgement | None:
    for excuse, reason in _EXCUSES.items():
        if record := trial_stats.first_excused.get(excuse):
            return _inconclusive(reason, Excused(record.error))
        if trial_stats.probe and trial_stats.probe.excuse == excuse:
            return _inconclusive(reason, Excused(trial_stats.probe.message))
    if record := trial_stats.first_excused.get("slow"):
        return _inconclusive(StopReason.SLOW, Excused(record.error))
    return None


def _cut_short(trial_stats: TrialStats) -> Judgement | None:
    stopped = trial_stats.end.stopped if trial_stats.end else StopReason.INTERRUPTED
    if stopped is None or stopped == StopReason.FAILURE:
        return None
    return Judgement("interrupted" if stopped == StopReason.INTERRUPTED else "inconclusive", stopped)


def _no_ok_request(trial_stats: TrialStats) -> Judgement | None:
    if trial_stats.stats.ok:
        return None
    if record := trial_stats.first_failure or trial_stats.first_allowed:
        return Judgement("failed", "errors", record=record)
    if trial_stats.phase.recorded and trial_stats.stats.requests and trial_stats.probe:
        return None  # a replayed hang-up has no ok request to show, so the probe speaks for the server
    return _inconclusive(StopReason.NO_OK_REQUEST, NoOkRequest())


def _unanswered(trial_stats: TrialStats, rules: Rules) -> Judgement | None:
    """It is in doubt if it would have failed, had every overdue request hung."""
    longest = trial_stats.longest_overdue
    if not longest or rules.allows(replace(longest, outcome=longest.silent_outcome)):
        return None
    stats = trial_stats.stats
    if stats.failures + trial_stats.overdue <= rules.max_error_rate * (stats.judged + trial_stats.overdue) + _ROUNDING:
        return None
    return _inconclusive(StopReason.UNANSWERED, Unanswered(trial_stats.overdue, longest.silent_s or 0.0))


def _unprobed(trial_stats: TrialStats) -> Judgement | None:
    """Its last request may have been the server's last."""
    return None if trial_stats.probe else Judgement("interrupted", StopReason.INTERRUPTED)


def _undelivered(trial_stats: TrialStats) -> Judgement | None:
    asked = trial_stats.start.concurrency or 0
    reached = trial_stats.stats.requests if trial_stats.start.thinks else trial_stats.stats.peak_in_flight
    if reached < asked:
        return _inconclusive(StopReason.LEVEL_NOT_REACHED, LevelNotReached(reached, asked, trial_stats.start.thinks))
    if trial_stats.kept_users_waiting:
        return _inconclusive(StopReason.CLIENT_SATURATED, KeptWaiting(trial_stats.waited_share))
    late = figure(trial_stats.lateness, "p90") or 0
    if (
        late > _LATE_MS and trial_stats.phase.punctual
    ):  # first, since a late client bunches its requests and so meets the cap
        return _inconclusive(StopReason.CLIENT_SATURATED, Late(late))
    if dropped := trial_stats.skipped["cap"]:
        return _inconclusive(StopReason.IN_FLIGHT_CAP, HeldBack(dropped))
    return None
