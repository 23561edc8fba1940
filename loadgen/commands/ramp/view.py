"""The story of a search for the first failing level."""

import math

from loadgen.config.options import RampOptions
from loadgen.errors import StopReason
from loadgen.model.failure import Failure
from loadgen.model.run import Run
from loadgen.model.summary import Capacity, Summary, TrialSummary
from loadgen.model.trial import CONCURRENCY, RAMP_PHASES, RATE, RESEND
from loadgen.report.cells import number
from loadgen.report.command import (
    RESTART_PLACEHOLDER,
    CommandReport,
    Tile,
    axis_of,
    blamed_kind,
    needs_restart,
    requests_passed,
    ruled_out,
)
from loadgen.report.commandline import flags, loadgen_line
from loadgen.store.state import RunState
from loadgen.units import plural
from loadgen.verdict.ramp import knee

# What a ramp's highest passing level delivered, and what stops the next.


_FAIR = {phase.name for phase in RAMP_PHASES if not phase.resent}


def fair_trials(summary: Summary) -> list[TrialSummary]:
    """Those that were a fair sample of their level."""
    return [trial for trial in summary.trials if trial.phase in _FAIR]


def capacity_of(summary: Summary) -> Capacity | None:
    level = summary.highest_passing_level
    passed = [trial for trial in fair_trials(summary) if trial.level == level and trial.verdict == "passed"]
    if not (level and passed):
        return None
    trial = max(passed, key=lambda trial: trial.ok)
    return Capacity(
        level=level,
        trial=trial.trial,
        users=trial.concurrency,
        requests=trial.requests,
        requests_per_s=trial.rate or trial.requests_per_s,
        output_tokens_per_s=_tokens_per_s(trial),
        input_tokens=round(trial.input_tokens / trial.ok, 1),
        output_tokens=round(trial.output_tokens / trial.ok, 1),
        slos=trial.slos,
        breaks_next=_breaks_next(summary),
        band=_band(summary),
    )


def _tokens_per_s(trial: TrialSummary) -> float | None:
    """At a rate that was kept up with, the wait for the last answers is no part of the time."""
    if trial.rate:
        return round(trial.rate * trial.output_tokens / trial.requests, 3)
    return trial.output_tokens_per_s


def _breaks_next(summary: Summary) -> str | None:
    failure = summary.failure
    if not failure:
        return None
    failed = [trial for trial in summary.trials if trial.level == summary.first_failing_level and trial.reason == "slo"]
    missed = [slo.slo for trial in failed for slo in trial.slos if not slo.met]
    return max(missed, key=missed.count) if missed and failure.reason == "slo" else failure.outcome


def _band(summary: Summary) -> tuple[float, float] | None:
    """It reaches over every level that was close or passed after it had failed, and over the boundary itself.

    A pass that a later trial overturned was only too brief.
    """
    trials = fair_trials(summary)
    failed_in = {trial.level: trial.trial for trial in reversed(trials) if trial.verdict == "failed"}
    wavering = {
        trial.level
        for trial in trials
        if trial.verdict == "passed" and trial.trial > failed_in.get(trial.level, math.inf)
    }
    largest = {trial.level: trial for trial in sorted(trials, key=lambda trial: trial.requests)}
    unsure = {level for level, trial in largest.items() if trial.close} | wavering
    if not unsure or (summary.failure and summary.failure.depends_on not in ("load", None)):
        return None
    ends = [level for level in (*unsure, summary.highest_passing_level, summary.first_failing_level) if level]
    return min(ends), max(ends)


# The story of a search for the first failing level.


_HARDER = "long-context"
_TOP_REACHED = (StopReason.MAX_CONCURRENCY, StopReason.RANGE_ENDED)


class RampReport(CommandReport):
    by_level = True
    tests_each_trial = True
    resumable = True

    def complete(self, summary: Summary, state: RunState) -> None:
        summary.axis = state.asked.axis
        failing, passing = _boundary(summary)
        summary.first_failing_level = failing
        summary.highest_passing_level = passing
        is_concurrency = axis_of(summary) is CONCURRENCY
        summary.first_failing_concurrency = int(failing) if failing and is_concurrency else None
        summary.highest_passing_concurrency = int(passing) if passing and is_concurrency else None
        summary.knee_concurrency = knee(_levels(summary)) if is_concurrency else None
        summary.capacity = capacity_of(summary)

    def passed(self, summary: Summary) -> str:
        level = axis_of(summary).say(summary.highest_passing_level or 0)
        return f"The server passed every level up to {level}: {requests_passed(summary)}."

    def failed(self, summary: Summary, failure: Failure, what: str) -> str:
        axis = axis_of(summary)
        if _no_level_meets_a_floor(summary):
            top = max(trial.level or 0 for trial in summary.trials)
            return f"No level up to {axis.say(top)} meets {' or '.join(_unmet_floors(summary))}."
        level = summary.first_failing_level or 0
        passed = summary.highest_passing_level
        at = f"at {axis.say(level)}"
        if _one_request_fails(summary):
            return f"The server fails at concurrency 1, on one request of the workload: {what}."
        if failure.depends_on == "chance":
            return f"The server fails now and then, and did so {at}: {what}."
        if failure.depends_on == "history":
            return f"The server wears out with use, and did so {at}: {what}."
        if summary.stop_reason == StopReason.BELOW_RANGE:
            return f"The server fails {at}, and passes at no level that was tried: {what}."
        if summary.stop_reason == StopReason.BOUNDARY_UNSTABLE and not failure.depends_on:
            return f"The server failed {at}, but that is no steady limit: {what}."
        if passed and (passed < level - 1 or not axis.whole):
            return f"The server fails {at} and passes at {axis.number(passed)}: {what}."
        return f"The server first fails {at}: {what}."

    def evidence(self, summary: Summary) -> list[str]:
        axis = axis_of(summary)
        if summary.failure and _no_level_meets_a_floor(summary):
            nearest = next(trial.level or 0 for trial in summary.trials if trial.verdict == "failed")
            return [f"{axis.say(nearest).capitalize()} came nearest."]
        level = summary.highest_passing_level
        passing = ruled_out(summary, f"Level {axis.number(level)}") if level else []
        return [*_repeats(summary), *passing, *_floors(summary), *self._why(summary), *blamed_kind(summary)]

    def _why(self, summary: Summary) -> list[str]:
        failure = summary.failure
        if summary.verdict == "passed":
            return ["The range ended with no failure, so the limit lies above it."]
        if not failure or summary.stop_reason == StopReason.BELOW_RANGE:
            return []
        if axis_of(summary) is CONCURRENCY or failure.depends_on not in ("load", None):
            return self.cause(failure)
        if summary.stop_reason == StopReason.BOUNDARY_UNSTABLE:
            return ["It may be wear, chance or one bad request, which a ramp of concurrency tells apart."]
        return ["This is the lowest failing level of those tried."] if summary.first_failing_level else []

    def cause(self, failure: Failure | None) -> list[str]:
        if not failure:
            return []
        if failure.depends_on == "load":
            return ["It depends on load; this is the lowest failing level of those tried."]
        return super().cause(failure) or ["The cause could not be tested."]

    def after_a_pass(self, summary: Summary, run: Run) -> str | None:
        """Longer prompts, if those can be had. Otherwise more time."""
        axis = axis_of(summary)
        asked = run.given_options
        if axis.length:
            return None
        if axis is RATE or "body" in asked or "data" in asked or asked.get("profile") == _HARDER:
            pace = ("--rate" if axis is RATE else "-c", f"{summary.highest_passing_level or 0:.10g}")
            kept = flags(run, without=RampOptions.model_fields)
            return loadgen_line("soak", summary.url, *kept, *pace, "--duration", "1h")
        kept = flags(run, without=("profile", "input_tokens", "output_tokens"))
        return loadgen_line(summary.command, summary.url, *kept, "--profile", _HARDER)

    def after_a_failure(self, summary: Summary, run: Run, failure: Failure) -> str | None:
        level = summary.first_failing_level or 0
        passed = summary.highest_passing_level or 0
        only_a_bracket = summary.stop_reason == StopReason.SERVER_NOT_RECOVERED and level - passed > 1
        if only_a_bracket and needs_restart(run, failure):
            kept = flags(run, without=("levels", "range", "start"))
            levels = f"{passed or 1:.10g},{level:.10g}"
            return loadgen_line(summary.command, summary.url, *kept, "--levels", levels, *RESTART_PLACEHOLDER)
        return super().after_a_failure(summary, run, failure)

    def leading_tiles(self, summary: Summary) -> list[Tile]:
        axis = axis_of(summary)
        levels = {"last passing": summary.highest_passing_level, "first failing": summary.first_failing_level}
        noun = "level" if axis is CONCURRENCY else axis.label
        tiles = [(f"{side} {noun}", axis.number(level) if level else "none") for side, level in levels.items()]
        capacity = summary.capacity
        if capacity and capacity.output_tokens:
            tiles.append(("tokens/s when passing", number(capacity.output_tokens_per_s)))
        elif capacity:
            tiles.append(("requests/s when passing", number(capacity.requests_per_s)))
        return tiles

    def in_order(self, trials: list[TrialSummary]) -> list[TrialSummary]:
        return sorted(trials, key=lambda trial: trial.level or 0)


def _boundary(summary: Summary) -> tuple[float | None, float | None]:
    """The first failing level, and the highest that passed below it."""
    axis = axis_of(summary)
    rate_limited = summary.failure is not None and summary.failure.depends_on == "rate" and axis is not RATE
    if rate_limited or _no_level_meets_a_floor(summary):  # then no level is to blame, and none is good enough
        return None, None
    failing: float | None = summary.first_failing_concurrency
    if axis is not CONCURRENCY:
        failing = min((trial.level or 0 for trial in summary.trials if trial.verdict == "failed"), default=None)
    latest = {trial.level or 0: trial for trial in _levels(summary) if trial.verdict == "passed" or trial.close}
    passing = [level for level, trial in latest.items() if trial.verdict == "passed"]  # and has not missed since
    return failing, max((level for level in passing if level < (failing or math.inf)), default=None)


def _one_request_fails(summary: Summary) -> bool:
    resent = any(trial.phase == RESEND.name and trial.verdict == "failed" for trial in summary.trials)
    return resent and summary.failure is not None and summary.failure.depends_on == "request"


def _levels(summary: Summary) -> list[TrialSummary]:
    """The trials that were a fair sample of their level."""
    return [trial for trial in summary.trials if trial.phase != RESEND.name]


def _lowest_to_meet(summary: Summary) -> dict[str, float | None]:
    """For each floor on throughput, the lowest level that met it."""
    lowest: dict[str, float | None] = {}
    for trial in sorted(_levels(summary), key=lambda trial: trial.level or 0):
        for result in trial.slos:
            if not result.statistic and not lowest.get(result.slo):
                lowest[result.slo] = trial.level if result.met else None
    return lowest


def _unmet_floors(summary: Summary) -> list[str]:
    return [floor for floor, level in _lowest_to_meet(summary).items() if not level]


def _no_level_meets_a_floor(summary: Summary) -> bool:
    """The climb reaches its top only if no level fails, so a failure there is the whole ramp's."""
    return summary.stop_reason in _TOP_REACHED and summary.verdict == "failed" and bool(_unmet_floors(summary))


def _floors(summary: Summary) -> list[str]:
    return [
        f"{floor} is first met at {axis_of(summary).say(level)}." if level else f"No level that was tried met {floor}."
        for floor, level in _lowest_to_meet(summary).items()
    ]


def _repeats(summary: Summary) -> list[str]:
    if _one_request_fails(summary):
        return ["Sent again by itself, that request failed every time."]
    level = summary.first_failing_level
    telling = [trial for trial in summary.trials if trial.phase != RESEND.name or trial.verdict == "failed"]
    tried = [trial.verdict for trial in telling if trial.level == level and trial.reason != StopReason.TOO_CLOSE]
    if not level or not tried:
        return []
    return [f"Level {axis_of(summary).number(level)} failed {tried.count('failed')} of {plural(len(tried), 'trial')}."]
