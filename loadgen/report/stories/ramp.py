"""The story of a search for the first failing level."""

import math

from loadgen.errors import StopReason
from loadgen.model.failure import Failure
from loadgen.model.run import Run
from loadgen.model.summary import Summary, TrialSummary
from loadgen.model.trial import RESEND
from loadgen.report.capacity import capacity_of
from loadgen.report.stories.story import (
    RESTART_PLACEHOLDER,
    Story,
    Tile,
    blamed_kind,
    needs_restart,
    requests_passed,
    ruled_out,
)
from loadgen.report.words.commandline import flags, loadgen_line
from loadgen.settings.options import RampOptions
from loadgen.store.fold import Fold
from loadgen.units import plural
from loadgen.verdict.levels import knee

_HARDER = "long-context"


class RampStory(Story):
    by_level = True
    tests_each_trial = True
    resumable = True

    def complete(self, summary: Summary, fold: Fold) -> None:
        self._set_concurrency(summary)
        summary.axis = fold.asked.axis
        summary.first_failing_level = summary.first_failing_concurrency
        summary.highest_passing_level = summary.highest_passing_concurrency
        summary.capacity = capacity_of(summary)

    def _set_concurrency(self, summary: Summary) -> None:
        levels = _levels(summary)
        summary.knee_concurrency = knee(levels)
        rate_limited = summary.failure is not None and summary.failure.depends_on == "rate"
        if rate_limited or _no_level_meets_a_floor(summary):  # then no level is to blame, and none is good enough
            summary.first_failing_concurrency = None
            summary.highest_passing_concurrency = None
            return
        below = summary.first_failing_concurrency or math.inf
        passing = [trial.concurrency or 0 for trial in levels if trial.verdict == "passed"]
        summary.highest_passing_concurrency = max((level for level in passing if level < below), default=None)

    def passed(self, summary: Summary) -> str:
        level = summary.highest_passing_concurrency
        return f"The server passed every level up to concurrency {level:,}: {requests_passed(summary)}."

    def failed(self, summary: Summary, failure: Failure, what: str) -> str:
        if _no_level_meets_a_floor(summary):
            top = max(trial.concurrency or 0 for trial in summary.trials)
            floors = " or ".join(_unmet_floors(summary))
            return f"No level up to concurrency {top:,} meets {floors}."
        level = summary.first_failing_concurrency or 0
        passed = summary.highest_passing_concurrency
        if _one_request_fails(summary):
            return f"The server fails at concurrency 1, on one request of the workload: {what}."
        if failure.depends_on == "chance":
            return f"The server fails now and then, and did so at concurrency {level:,}: {what}."
        if failure.depends_on == "history":
            return f"The server wears out with use, and did so at concurrency {level:,}: {what}."
        if passed and passed < level - 1:
            return f"The server fails at concurrency {level:,} and passes at {passed:,}: {what}."
        return f"The server first fails at concurrency {level:,}: {what}."

    def evidence(self, summary: Summary) -> list[str]:
        if summary.failure and _no_level_meets_a_floor(summary):
            return [f"Concurrency {summary.failure.concurrency:,} came nearest."]
        level = summary.highest_passing_concurrency
        passing = ruled_out(summary, f"Level {level:,}") if level else []
        return [*_repeats(summary), *passing, *_floors(summary), *self.cause(summary.failure), *blamed_kind(summary)]

    def cause(self, failure: Failure | None) -> list[str]:
        if not failure:
            return []
        if failure.depends_on == "load":
            return ["It depends on load; this is the lowest failing level of those tried."]
        return super().cause(failure) or ["The cause could not be tested."]

    def after_a_pass(self, summary: Summary, run: Run) -> str:
        """Longer prompts, if those can be had. Otherwise more time."""
        asked = run.given_options
        if "body" in asked or "data" in asked or asked.get("profile") == _HARDER:
            level = str(summary.highest_passing_concurrency)
            kept = flags(run, without=RampOptions.model_fields)
            return loadgen_line("soak", summary.url, *kept, "-c", level, "--duration", "1h")
        kept = flags(run, without=("profile", "input_tokens", "output_tokens"))
        return loadgen_line(summary.command, summary.url, *kept, "--profile", _HARDER)

    def after_a_failure(self, summary: Summary, run: Run, failure: Failure) -> str | None:
        level = summary.first_failing_concurrency or 0
        passed = summary.highest_passing_concurrency or 0
        only_a_bracket = summary.stop_reason == StopReason.SERVER_NOT_RECOVERED and level - passed > 1
        if only_a_bracket and needs_restart(run, failure):
            kept = flags(run, without=("levels",))
            levels = f"{max(passed, 1)},{level}"
            return loadgen_line(summary.command, summary.url, *kept, "--levels", levels, *RESTART_PLACEHOLDER)
        return super().after_a_failure(summary, run, failure)

    def leading_tiles(self, summary: Summary) -> list[Tile]:
        return [
            ("last passing level", _level(summary.highest_passing_concurrency)),
            ("first failing level", _level(summary.first_failing_concurrency)),
        ]

    def in_order(self, trials: list[TrialSummary]) -> list[TrialSummary]:
        return sorted(trials, key=lambda trial: trial.concurrency or 0)


def _one_request_fails(summary: Summary) -> bool:
    resent = any(trial.phase == RESEND.name and trial.verdict == "failed" for trial in summary.trials)
    return resent and summary.failure is not None and summary.failure.depends_on == "request"


def _level(level: int | None) -> str:
    return f"{level:,}" if level else "none"


def _levels(summary: Summary) -> list[TrialSummary]:
    """The trials that were a fair sample of their level."""
    return [trial for trial in summary.trials if trial.phase != RESEND.name]


def _lowest_to_meet(summary: Summary) -> dict[str, int | None]:
    """For each floor on throughput, the lowest level that met it."""
    lowest: dict[str, int | None] = {}
    for trial in sorted(_levels(summary), key=lambda trial: trial.concurrency or 0):
        for result in trial.slos:
            if not result.statistic and not lowest.get(result.slo):
                lowest[result.slo] = trial.concurrency if result.met else None
    return lowest


def _unmet_floors(summary: Summary) -> list[str]:
    return [floor for floor, level in _lowest_to_meet(summary).items() if not level]


def _no_level_meets_a_floor(summary: Summary) -> bool:
    """The climb reaches its top only if no level fails, so a failure there is the whole ramp's."""
    climbed = summary.stop_reason == StopReason.MAX_CONCURRENCY
    return climbed and summary.verdict == "failed" and bool(_unmet_floors(summary))


def _floors(summary: Summary) -> list[str]:
    return [
        f"{floor} is first met at concurrency {level:,}." if level else f"No level that was tried met {floor}."
        for floor, level in _lowest_to_meet(summary).items()
    ]


def _repeats(summary: Summary) -> list[str]:
    if _one_request_fails(summary):
        return ["Sent again by itself, that request failed every time."]
    level = summary.first_failing_concurrency
    telling = [trial for trial in summary.trials if trial.phase != RESEND.name or trial.verdict == "failed"]
    tried = [trial.verdict for trial in telling if trial.concurrency == level]
    if not level or not tried:
        return []
    return [f"Level {level:,} failed {tried.count('failed')} of {plural(len(tried), 'trial')}."]
