"""The story of a search for the first failing level."""

from loadgen.errors import StopReason
from loadgen.model.failure import Failure
from loadgen.model.run import Run
from loadgen.model.summary import Summary, TrialSummary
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
        summary.knee_concurrency = knee(summary.trials)

    def passed(self, summary: Summary) -> str:
        level = summary.highest_passing_concurrency
        return f"The server passed every level up to concurrency {level:,}: {requests_passed(summary)}."

    def failed(self, summary: Summary, failure: Failure, what: str) -> str:
        level = summary.first_failing_concurrency or 0
        passed = summary.highest_passing_concurrency
        if failure.depends_on == "history":
            return f"The server wears out with use, and did so at concurrency {level:,}: {what}."
        if passed and passed < level - 1:
            return f"The server fails at concurrency {level:,} and passes at {passed:,}: {what}."
        return f"The server first fails at concurrency {level:,}: {what}."

    def evidence(self, summary: Summary) -> list[str]:
        passing = ruled_out(summary, f"Level {summary.highest_passing_concurrency or 0:,}")
        return [*_repeats(summary), *passing, *self.cause(summary.failure), *blamed_kind(summary)]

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


def _level(level: int | None) -> str:
    return f"{level:,}" if level else "none"


def _repeats(summary: Summary) -> list[str]:
    level = summary.first_failing_concurrency
    tried = [trial.verdict for trial in summary.trials if trial.concurrency == level]
    if not level or not tried:
        return []
    return [f"Level {level:,} failed {tried.count('failed')} of {plural(len(tried), 'trial')}."]
