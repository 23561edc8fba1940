"""A pattern in the errors, and who answered with them."""

from loadgen.model.failure import Failure
from loadgen.model.pattern import DeadPool, FixedTimeout, Pattern, RateLimit
from loadgen.model.summary import Summary
from loadgen.units import show_duration

_SAME_MOMENT_S = 5.0  # as a soak's first failure, whose time its headline has just given


def named(pattern: Pattern) -> str:
    match pattern:
        case FixedTimeout():
            return f"a fixed timeout of {show_duration(pattern.seconds)}"
        case RateLimit():
            return f"rate limited{_near(pattern)}"
        case DeadPool():
            return "a pool that is partly dead"


def shown_by(pattern: Pattern) -> str:
    """Why it is called that."""
    match pattern:
        case FixedTimeout(clock="total"):
            return "requests failed that long after they were sent"
        case FixedTimeout():
            return "requests failed after that long without a token"
        case RateLimit(requests_per_s=None):
            return "a single request was turned away, soon after another was served"
        case RateLimit():
            return "refusals follow how many requests were let in just before, not how many were in flight"
        case DeadPool():
            span = f"for {show_duration(pattern.length_s)}" if pattern.recovered else "to the end"
            return f"{pattern.share:.0%} of requests found no server, from {show_duration(pattern.onset_s)} {span}"


def in_headline(pattern: Pattern, failure: Failure, summary: Summary) -> str:
    """What happened, to follow a colon."""
    by = _answered(failure, summary.answered_by)
    if not isinstance(pattern, DeadPool):
        return f"{named(pattern)}{by}"
    lost = f"{pattern.share:.0%} of requests got HTTP {failure.status}{by}"
    if len(summary.trials) > 1:  # a ramp measures it in one trial, and does not see it begin
        return f"its pool is partly dead, and {lost}"
    told = isinstance(summary.time_to_first_failure_s, float) and pattern.onset_s - (failure.at_s or 0) < _SAME_MOMENT_S
    onset = "then" if told else show_duration(pattern.onset_s)
    when = f"for {show_duration(pattern.length_s)} from {onset}" if pattern.recovered else f"from {onset} on"
    return f"its pool is partly dead, and {when} {lost}"


def _answered(failure: Failure, who: str | None) -> str:
    """A stream that was cut had its headers long before, so they do not say who cut it."""
    if not who:
        return ""
    return f", answered by {who}" if (failure.status or 0) >= 400 else f", behind {who}"


def _near(limit: RateLimit) -> str:
    rate = limit.requests_per_s
    if not rate:
        return ""
    return f", near {rate:,g} requests/s" if rate >= 1 else f", near {60 * rate:.2g} requests/min"
