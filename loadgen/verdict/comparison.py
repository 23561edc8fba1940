"""Whether a later run fails sooner, more often or in new ways."""

import math

from loadgen.model.comparison import LessAvailable, LevelFell, MoreErrors, NewError, NowFails, Regression
from loadgen.model.summary import DECIDED, ErrorGroup, Summary, Totals, Verdict
from loadgen.verdict.speed import STANDARD_ERRORS

_NEW_ERRORS_NAMED = 3
_ROUNDING = 1e-9
# An outage lasts as long as a restart happens to take. So the time down must double, and grow by this share of the run.
_MORE_DOWNTIME = 0.01
_BY_LUCK = ("chance", "history")  # such a failure's level says nothing


def verdict_of(old: Summary, new: Summary, regressed: bool, blurred: bool) -> Verdict:
    """`blurred`: the later run was slower, by no more than the client's own delay could explain."""
    if regressed:
        return "failed"
    if blurred or new.verdict not in DECIDED or (new.failure and old.verdict not in DECIDED):
        return "inconclusive"
    return "passed"


def new_errors(old: Summary, new: Summary) -> list[ErrorGroup]:
    known = {(group.outcome, group.signature) for group in old.errors}
    return [group for group in new.errors if (group.outcome, group.signature) not in known]


def error_regressions(old: Summary, new: Summary) -> list[Regression]:
    """A server that now goes further meets new errors at its new limit. That is no regression."""
    if not old.verdict == new.verdict == "failed" or _goes_further(old, new) or _same_crash(old, new):
        return []
    counted = [group for group in new_errors(old, new) if group.counted]
    return [NewError(group.example) for group in counted[:_NEW_ERRORS_NAMED]]


def breaking_regressions(old: Summary, new: Summary, tolerance: float, by_level: bool) -> list[Regression]:
    """`by_level`: the later run searched for its failing level, and did not hold one load."""
    if new.verdict != "failed" or _untried(old, new):
        return []
    if old.verdict == "passed":
        return [NowFails(whole_run_passed=True)]
    if old.verdict != "failed":
        return _level_had_passed(old, new)
    if by_level:
        return _lower_level(old, new, tolerance)
    if old.first_failing_concurrency != new.first_failing_concurrency:
        return []
    return _more_errors(old.totals, new.totals, new.first_failing_concurrency, tolerance) + _less_available(old, new)


def _untried(old: Summary, new: Summary) -> bool:
    """The later run failed at a level beyond any that the earlier one tried."""
    tried = [trial.concurrency for trial in old.trials if trial.concurrency]
    return bool(tried) and (new.highest_passing_concurrency or 0) >= max(tried)


def _goes_further(old: Summary, new: Summary) -> bool:
    return (new.first_failing_concurrency or 0) > (old.first_failing_concurrency or math.inf) or _untried(old, new)


def _same_crash(old: Summary, new: Summary) -> bool:
    """One crash shows as a reset, a close or a refusal, by luck."""
    return all(summary.failure and summary.failure.family == "crash" for summary in (old, new))


def _level_had_passed(old: Summary, new: Summary) -> list[Regression]:
    level = new.first_failing_concurrency
    if level and level <= (old.highest_passing_concurrency or 0):
        return [NowFails(whole_run_passed=False)]
    return []


def _lower_level(old: Summary, new: Summary, tolerance: float) -> list[Regression]:
    was = old.first_failing_concurrency
    now = new.first_failing_concurrency
    by_luck = all(summary.failure and summary.failure.depends_on in _BY_LUCK for summary in (old, new))
    if not was or not now or by_luck:
        return []
    # The earlier boundary lies anywhere above its last pass, so that is what the later run must undercut.
    lowest_possible = (old.highest_passing_concurrency or 0) + 1
    if now < was and now < lowest_possible * (1 - tolerance) + _ROUNDING:
        return [LevelFell(was, now)]
    return []


def _more_errors(old: Totals, new: Totals, level: int | None, tolerance: float) -> list[Regression]:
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
