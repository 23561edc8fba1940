"""The story of one load. A command whose runs differ overrides what differs."""

from typing import NamedTuple

from loadgen.error_text import REDACTED
from loadgen.errors import SIGNAL_EXIT, Exit, StopReason
from loadgen.model.failure import Failure
from loadgen.model.run import Run
from loadgen.model.summary import DeadPool, FixedTimeout, Pattern, RateLimit, Summary, TrialSummary
from loadgen.model.trial import AXES, CONCURRENCY, Axis
from loadgen.report.cells import load_text
from loadgen.report.commandline import REACH, Variable, flags, loadgen_line
from loadgen.report.reasons import CHECK_TEXTS, OUTCOME_TEXTS
from loadgen.store.state import RunState
from loadgen.text import one_line
from loadgen.units import plural, show_duration
from loadgen.verdict.slos import excluded_rate

# A summary's levels, whatever the command and its axis.


def axis_of(summary: Summary) -> Axis:
    return AXES.get(summary.axis or "", CONCURRENCY)


def highest_passing(summary: Summary) -> float | None:
    return summary.highest_passing_level or summary.highest_passing_concurrency


# A pattern in the errors, and who answered with them.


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


# The story of one load. A command whose runs differ overrides what differs.


Tile = tuple[str, str]  # a label and its figure, at the top of the page
VERDICT_EXITS = {"passed": Exit.PASSED, "failed": Exit.FAILED}
_SIGINT = 2  # a run that was killed outright left no signal, and is shown as if by Ctrl-C
_DOUBT_WIDTH = 600
_KIND_WIDTH = 60
_FEWEST_TO_BLAME_A_KIND = 3
_CAUSES = {
    "history": "The cause is history, not the level: a fresh server fails after about the same amount of work.",
    "chance": "It comes and goes, so the level is not an exact boundary.",
    "request": "It fails without any load.",
    "rate": "The cause is how often requests are sent, not how many are in flight.",
    "pool": "The cause is which server of the pool gets the request, not the load.",
}
_UNENDED: dict[str, str] = {StopReason.RUNNING: "The run is still going", StopReason.KILLED: "The run was killed"}
_NOT_SHRINKABLE = ("startup", "control", "slo", "backlog", "cut", "decay")
RESTART_PLACEHOLDER = ("--restart-cmd", Variable.of("restart_cmd"))


class Standing(NamedTuple):
    """How far a run without trials has come."""

    text: str
    done: float | None  # the share of its time, if that is known
    settled: list[str]  # news, of which each line is shown once
    open: list[str]  # what is still being worked on


class CommandReport:
    has_trials = True  # otherwise there is no load to compare with another run's
    by_level = False  # its trials are levels, and are charted and compared as such
    measures = True  # its trials are loads worth a table and a chart, not steps of a search for something else
    tests_each_trial = False  # JUnit gets a case for each
    resumable = False
    page = "run.html"  # its template

    def complete(self, summary: Summary, state: RunState) -> None:
        """Set the keys that only this command has."""

    def standing(self, state: RunState, now_s: float) -> Standing | None:
        """For the live view and the log. None where the current trial says it all."""
        return None

    def exit_code(self, summary: Summary) -> int:
        if summary.verdict == "interrupted":
            return SIGNAL_EXIT + (summary.signal or _SIGINT)
        return int(VERDICT_EXITS.get(summary.verdict, Exit.INCONCLUSIVE))

    def headline(self, summary: Summary) -> str:
        if summary.verdict == "failed" and summary.failure:
            return self._failure_headline(summary, summary.failure)
        if summary.verdict == "passed":
            return self.passed(summary)
        level = None if summary.stop_reason == StopReason.NO_USABLE_ANSWER else highest_passing(summary)
        so_far = f" {axis_of(summary).say(level).capitalize()} had passed." if level else ""
        if summary.doubt:
            return one_line(summary.doubt.message, _DOUBT_WIDTH) + so_far
        how = _UNENDED.get(summary.stop_reason, "The run was stopped")
        return f"{how}, with {self.unended(summary)}.{so_far}"

    def unended(self, summary: Summary) -> str:
        return f"no failure in {plural(summary.totals.requests, 'request')}"

    def _failure_headline(self, summary: Summary, failure: Failure) -> str:
        what = _what_happened(failure)
        if pattern := summary.pattern:
            what = in_headline(pattern, failure, summary)
        elif summary.answered_by and not failure.server_exit:
            what += f", with HTTP {failure.status} from {summary.answered_by}"
        if isinstance(pattern, RateLimit):  # the level is not the cause, so none is named
            return f"The server is {what}{_share_failed(summary)}."
        if isinstance(pattern, DeadPool) and self.by_level:
            return f"The server fails at any level: {what}."
        if failure.reason == "startup":
            return f"The server never started: {what}."
        if failure.reason == "control":
            return f"The server fails at concurrency 1, on a minimal request: {what}."
        if failure.reason == "sample":
            return f"The server fails at concurrency 1, on one request of the workload: {what}."
        return self.failed(summary, failure, what)

    def passed(self, summary: Summary) -> str:
        span = show_duration(sum(trial.duration_s for trial in summary.trials))
        return f"The server passed{at_load(summary)}: {requests_passed(summary)} in {span}."

    def failed(self, summary: Summary, failure: Failure, what: str) -> str:
        return f"The server failed{at_load(summary)}: {what}{_share_failed(summary)}."

    def evidence(self, summary: Summary) -> list[str]:
        return [*ruled_out(summary, "It"), *self.cause(summary.failure), *blamed_kind(summary)]

    def cause(self, failure: Failure | None) -> list[str]:
        if failure and failure.depends_on in _CAUSES:
            return [_CAUSES[failure.depends_on]]
        return []

    def next_command(self, summary: Summary, run: Run) -> str | None:
        if self.resumable and can_go_on(summary):
            again = (*REACH, "param") if REDACTED in str(run.settings.get("param")) else REACH
            return loadgen_line(summary.command, summary.url, "--resume", summary.run_dir, *flags(run, again))
        failure = summary.failure
        if not failure:
            return self.after_a_pass(summary, run) if summary.verdict == "passed" else None
        if failure.reason in _NOT_SHRINKABLE or not failure.incident:
            return None
        if isinstance(summary.pattern, RateLimit | DeadPool):  # no request is to blame
            return None
        return self.after_a_failure(summary, run, failure)

    def after_a_pass(self, summary: Summary, run: Run) -> str | None:
        return None

    def after_a_failure(self, summary: Summary, run: Run, failure: Failure) -> str | None:
        restart = RESTART_PLACEHOLDER if needs_restart(run, failure) else ()
        return loadgen_line("shrink", recording_of(summary, failure), summary.url, *flags(run, REACH), *restart)

    def tiles(self, summary: Summary) -> list[Tile]:
        counts = [("requests", f"{summary.totals.requests:,}"), ("failed", f"{summary.totals.failures:,}")]
        return self.leading_tiles(summary) + counts

    def leading_tiles(self, summary: Summary) -> list[Tile]:
        for trial in summary.trials[:1]:
            if trial.concurrency or trial.rate:
                return [("concurrency" if trial.concurrency else "rate", load_text(trial))]
        return []

    def in_order(self, trials: list[TrialSummary]) -> list[TrialSummary]:
        return trials


def _share_failed(summary: Summary) -> str:
    totals = summary.totals
    return f" ({totals.failures:,} of {plural(totals.requests, 'request')})" if totals.failures else ""


def _what_happened(failure: Failure) -> str:
    if failure.server_exit:
        return f"its process {failure.server_exit}"
    if failure.server_after == "down" and failure.reason != "control":
        return "it went down"
    if failure.check in CHECK_TEXTS:
        return CHECK_TEXTS[failure.check]
    if failure.reason == "probe":
        return "afterwards it could not serve a single request"
    return OUTCOME_TEXTS.get(failure.outcome or "", "it failed")


def can_go_on(summary: Summary) -> bool:
    if summary.stop_reason in (StopReason.UNREACHABLE, StopReason.NEVER_READY):
        return bool(summary.gaps)  # it was a resume that found no server
    return summary.stop_reason in (StopReason.KILLED, StopReason.INTERRUPTED)


def needs_restart(run: Run, failure: Failure) -> bool:
    has_command = "server_cmd" in run.given or "restart_cmd" in run.given
    return failure.server_after in ("down", "hung", "erroring") and not has_command


def recording_of(summary: Summary, failure: Failure) -> str:
    """What reproduces it: the incident, or the whole run where history was the cause."""
    if failure.depends_on == "history":
        return summary.run_dir
    return f"{summary.run_dir}/{failure.incident}"


def at_load(summary: Summary) -> str:
    for trial in summary.trials[:1]:
        if trial.rate:
            return f" at {trial.rate:g} requests a second"
        if trial.concurrency:
            return f" at concurrency {trial.concurrency:,}"
    return ""


def requests_passed(summary: Summary) -> str:
    totals = summary.totals
    errors = totals.requests - totals.ok - totals.outcomes.get("cancelled", 0)
    if errors:
        return f"{plural(totals.requests, 'request')}, {errors:,} with errors that were allowed"
    return f"{plural(totals.requests, 'request')} with no failure"


def ruled_out(summary: Summary, subject: str) -> list[str]:
    level = highest_passing(summary)
    at_level = [trial for trial in summary.trials if level in (None, trial.level)]
    clean = sum(trial.ok for trial in at_level if trial.rules_out_failure_rate and (level or not trial.concurrency))
    if not clean or summary.stop_reason == StopReason.NO_USABLE_ANSWER:
        return []
    claim = f"rules out a failure rate above {100 * excluded_rate(clean):.2g}% (95% confidence)"
    return [f"{subject} passed {plural(clean, 'request')}, which {claim}."]


def blamed_kind(summary: Summary) -> list[str]:
    blamed = [name for name, kind in summary.kinds.items() if kind.failures]
    if len(blamed) == 1 and len(summary.kinds) > 1 and summary.totals.failures >= _FEWEST_TO_BLAME_A_KIND:
        return [f"Every failure was a request of kind {one_line(blamed[0], _KIND_WIDTH)}."]
    return []
