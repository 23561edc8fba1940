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
from loadgen.store.rules import Rules
from loadgen.store.stats import figure
from loadgen.store.tally import Tally
from loadgen.verdict.blame import blamed_request
from loadgen.verdict.chance import beyond_chance
from loadgen.verdict.slos import judge_slos

_LATE_MS = 250  # later than this, bursts are smoothed out and the server gets an easier load
_ROUNDING = 1e-9  # one failure in ten must be within 10%
_EXCUSES = {"client": StopReason.CLIENT_ERROR, "quota": StopReason.QUOTA}


def failure_is_certain(tally: Tally, rules: Rules) -> bool:
    """No requests still to come could bring the error rate back within bounds."""
    stats = tally.stats
    if not rules.max_error_rate or not stats.failures:
        return bool(stats.failures)
    if tally.start.requests and not tally.start.whole_conversations:
        return stats.failures > rules.max_error_rate * tally.start.requests
    return beyond_chance(stats.failures, stats.judged, rules.max_error_rate)


def judge(tally: Tally, rules: Rules) -> Judgement:
    """The first rule that applies decides. A failure that was seen stands, whatever else is in doubt."""
    return (
        _failure(tally, rules)
        or _excuse(tally)
        or _cut_short(tally)
        or _no_ok_request(tally)
        or judge_slos(tally, rules)
        or _unanswered(tally, rules)
        or _undelivered(tally)
        or _unprobed(tally)
        or Judgement("passed")
    )


def _inconclusive(reason: str, detail: Detail) -> Judgement:
    return Judgement("inconclusive", reason, detail)


def _failure(tally: Tally, rules: Rules) -> Judgement | None:
    stats = tally.stats
    too_many = stats.failures > rules.max_error_rate * stats.judged + _ROUNDING
    if too_many and (not _cut_short(tally) or failure_is_certain(tally, rules)):
        record = blamed_request(tally, rules)
        return Judgement("failed", "errors" if record else "probe", record=record)
    if tally.probe and tally.probe.failed:
        return Judgement("failed", "probe", record=blamed_request(tally, rules))
    return None


def _excuse(tally: Tally) -> Judgement | None:
    for excuse, reason in _EXCUSES.items():
        if record := tally.first_excused.get(excuse):
            return _inconclusive(reason, Excused(record.error))
        if tally.probe and tally.probe.excuse == excuse:
            return _inconclusive(reason, Excused(tally.probe.message))
    if record := tally.first_excused.get("slow"):
        return _inconclusive(StopReason.SLOW, Excused(record.error))
    return None


def _cut_short(tally: Tally) -> Judgement | None:
    stopped = tally.end.stopped if tally.end else StopReason.INTERRUPTED
    if stopped is None or stopped == StopReason.FAILURE:
        return None
    return Judgement("interrupted" if stopped == StopReason.INTERRUPTED else "inconclusive", stopped)


def _no_ok_request(tally: Tally) -> Judgement | None:
    if tally.stats.ok:
        return None
    if record := tally.first_failure or tally.first_allowed:
        return Judgement("failed", "errors", record=record)
    if tally.phase.recorded and tally.stats.requests and tally.probe:
        return None  # a replayed hang-up has no ok request to show, so the probe speaks for the server
    return _inconclusive(StopReason.NO_OK_REQUEST, NoOkRequest())


def _unanswered(tally: Tally, rules: Rules) -> Judgement | None:
    """It is in doubt if it would have failed, had every overdue request hung."""
    longest = tally.longest_overdue
    if not longest or rules.allows(replace(longest, outcome=longest.silent_outcome)):
        return None
    stats = tally.stats
    if stats.failures + tally.overdue <= rules.max_error_rate * (stats.judged + tally.overdue) + _ROUNDING:
        return None
    return _inconclusive(StopReason.UNANSWERED, Unanswered(tally.overdue, longest.silent_s or 0.0))


def _unprobed(tally: Tally) -> Judgement | None:
    """Its last request may have been the server's last."""
    return None if tally.probe else Judgement("interrupted", StopReason.INTERRUPTED)


def _undelivered(tally: Tally) -> Judgement | None:
    asked = tally.start.concurrency or 0
    reached = tally.stats.requests if tally.start.thinks else tally.stats.peak_in_flight
    if reached < asked:
        return _inconclusive(StopReason.LEVEL_NOT_REACHED, LevelNotReached(reached, asked, tally.start.thinks))
    if tally.kept_users_waiting:
        return _inconclusive(StopReason.CLIENT_SATURATED, KeptWaiting(tally.waited_share))
    late = figure(tally.lateness, "p90") or 0
    if late > _LATE_MS and tally.phase.punctual:  # first, since a late client bunches its requests and so meets the cap
        return _inconclusive(StopReason.CLIENT_SATURATED, Late(late))
    if dropped := tally.skipped["cap"]:
        return _inconclusive(StopReason.IN_FLIGHT_CAP, HeldBack(dropped))
    return None
