"""Whether a later run fails sooner, more often or in new ways."""

import math

from loadgen.model.axis import CONCURRENCY
from loadgen.model.comparison import (
    LessAvailable,
    LevelFell,
    MoreErrors,
    MoreSuspects,
    NewError,
    NowFails,
    Regression,
    WindowFell,
)
from loadgen.model.summary import ErrorGroup, Summary, Totals
from loadgen.verdict.entrant import Entrant
from loadgen.verdict.noise import STANDARD_ERRORS
from loadgen.verdict.reach import fails_gradually, falls_short, misses_narrowly

_NEW_ERRORS_NAMED = 3
# An outage lasts as long as a restart happens to take. So the time down must double, and grow by this share of the run.
_MORE_DOWNTIME = 0.01


def new_errors(old: Summary, new: Summary) -> list[ErrorGroup]:
    known = {(group.outcome, group.signature) for group in old.errors}
    return [group for group in new.errors if (group.outcome, group.signature) not in known]


def error_regressions(old: Entrant, new: Entrant) -> list[Regression]:
    """A server that now goes further meets new errors at its new limit. That is no regression."""
    both_failed = old.summary.verdict == new.summary.verdict == "failed"
    if not both_failed or _fails_later(old, new) or _same_crash(old.summary, new.summary):
        return []
    was, now = old.summary.failure, new.summary.failure
    if was and now and not new.summary.trials and was.key != now.key:  # a failure in preflight is in no group
        return [NewError(now.message)]
    counted = [group for group in new_errors(old.summary, new.summary) if group.counted]
    return [NewError(group.example) for group in counted[:_NEW_ERRORS_NAMED]]


def breaking_regressions(old: Entrant, new: Entrant, tolerance: float) -> list[Regression]:
    before = old.summary
    after = new.summary
    if after.verdict != "failed" and ends_lower(old, new, tolerance) and old.axis.length:
        return [WindowFell(old.window, new.window)] if old.window and new.window and new.window < old.window else []
    if before.verdict == after.verdict == "passed" and not new.is_ramp and old.samples.keys() == new.samples.keys():
        return _more_errors(before.totals, after.totals, new.passing, tolerance)  # within --max-error-rate
    if after.verdict != "failed" or is_untried(old, new):
        return []
    if old.is_ramp and new.is_ramp and old.passing and new.failing and fails_gradually(new):
        return _lower_level(old, new, tolerance)
    if before.verdict == "passed":
        return [] if _only_just_fails(old, new, tolerance) else [NowFails(whole_run_passed=True)]
    if before.verdict != "failed":
        return _level_had_passed(old, new)
    if new.is_ramp:
        return _lower_level(old, new, tolerance)
    if old.failing != new.failing:
        return []
    return _more_errors(before.totals, after.totals, new.failing, tolerance) + _less_available(before, after)


def ends_lower(old: Entrant, new: Entrant, tolerance: float) -> bool:
    """True if the later ramp never failed, and never came near the highest level that the earlier one passed."""
    if not (old.is_ramp and new.is_ramp and old.passing and new.passing) or new.failing:
        return False
    return new.passing < old.passing * (1 - tolerance)


def suspect_regressions(old: Entrant, new: Entrant, tolerance: float) -> list[Regression]:
    """Return the checks that suspect clearly more answers. A run alone excuses what its idle server also does."""
    found: list[Regression] = []
    for check in sorted(old.suspects.keys() & new.suspects.keys()) if old.answers and new.answers else ():
        was = old.suspects[check] / old.answers
        now = new.suspects[check] / new.answers
        both = (old.suspects[check] + new.suspects[check]) / (old.answers + new.answers)
        error = math.sqrt(both * (1 - both) * (1 / old.answers + 1 / new.answers))
        if now > was * (1 + tolerance) and now - was > STANDARD_ERRORS * error:
            found.append(MoreSuspects(check, was, now))
    return found


def is_untried(old: Entrant, new: Entrant) -> bool:
    """The later run failed at a level beyond any that the earlier one tried."""
    trials = old.summary.trials
    tried = [(trial.concurrency if new.axis == CONCURRENCY else trial.level) or 0 for trial in trials]
    return any(tried) and (new.passing or 0) >= max(tried)


def _only_just_fails(old: Entrant, new: Entrant, tolerance: float) -> bool:
    """An unchanged server that stands at an SLO's limit falls on either side of it by luck."""
    trials = new.summary.trials
    if len(trials) != 1 or new.summary.outages or not fails_gradually(new):
        return False
    return misses_narrowly(old, new, trials[0].level, tolerance)


def _fails_later(old: Entrant, new: Entrant) -> bool:
    return (new.failing or 0) > (old.failing or math.inf) or is_untried(old, new)


def _same_crash(old: Summary, new: Summary) -> bool:
    """One crash shows as a reset, a close or a refusal, by luck."""
    return all(summary.failure and summary.failure.family == "crash" for summary in (old, new))


def _level_had_passed(old: Entrant, new: Entrant) -> list[Regression]:
    if new.failing and new.failing <= (old.passing or 0):
        return [NowFails(whole_run_passed=False)]
    return []


def _lower_level(old: Entrant, new: Entrant, tolerance: float) -> list[Regression]:
    if old.passing and not (new.passing or new.failing):  # no level is good enough now
        return [NowFails(whole_run_passed=False)]
    if not (new.failing and falls_short(old, new, tolerance)):
        return []
    if old.failing:
        return [LevelFell(old.failing, new.failing)]
    return [NowFails(whole_run_passed=old.summary.verdict == "passed")]


def _more_errors(old: Totals, new: Totals, level: float | None, tolerance: float) -> list[Regression]:
    if not old.requests or not new.requests:
        return []
    was = old.failures / old.requests
    now = new.failures / new.requests
    # Requests in flight together fail together, so they count as one observation.
    error = math.sqrt((was / old.requests + now / new.requests) * (level or 1))
    if now > was * (1 + tolerance) and now - was > STANDARD_ERRORS * error:
        return [MoreErrors(was, now)]
    return []


def _less_available(old: Summary, new: Summary) -> list[Regression]:
    was = old.availability
    now = new.availability
    if was and isinstance(now, float) and 1 - now > 2 * (1 - was) + _MORE_DOWNTIME:
        return [LessAvailable(was, now)]
    return []
