"""comparison.json: two runs side by side, and whether the later one is worse."""

from typing import NamedTuple

from fastdigest import TDigest

from loadgen.errors import Exit
from loadgen.model.comparison import (
    ComparedLevel,
    Comparison,
    LessAvailable,
    LevelFell,
    MoreErrors,
    NewError,
    NowFails,
    Regression,
    Side,
    Slower,
)
from loadgen.model.summary import DECIDED, Summary, Verdict
from loadgen.report.stories.story import VERDICT_EXITS, Story
from loadgen.report.summary import summarize
from loadgen.report.words.reasons import show_change
from loadgen.store.fold import Fold
from loadgen.text import one_line
from loadgen.verdict.comparison import breaking_regressions, error_regressions, new_errors, verdict_of
from loadgen.verdict.levels import Merged, by_level
from loadgen.verdict.speed import slowdowns

# The options that change what a figure means.
_SHAPING = ("concurrency", "stream", "output_tokens", "param", "rate", "arrivals", "rounds", "level_duration", "speed")


class Contender(NamedTuple):
    fold: Fold
    story: Story


class _Shared(NamedTuple):
    """A level that both runs tried."""

    load: float
    old: Merged
    new: Merged
    slowdowns: list[Slower]


def compare_runs(before: Contender, after: Contender, tolerance: float, command: str) -> Comparison:
    old = summarize(*before)
    new = summarize(*after)
    shared = _shared_levels(before.fold, after.fold, tolerance)
    levels = [_level(level) for level in shared]
    doubts = [_blurred(slower) for level in shared for slower in level.slowdowns if slower.blurred]
    breaking = breaking_regressions(old, new, tolerance, after.story.by_level)
    regressions = [_worse(regression, new) for regression in breaking]
    regressions += [text for level in levels for text in level.regressions]
    regressions += [_worse(regression, new) for regression in error_regressions(old, new)]
    verdict = verdict_of(old, new, bool(regressions), bool(doubts))
    return Comparison(
        command=command,
        verdict=verdict,
        message=doubts[0] if doubts and not regressions else _headline(verdict, old, new, regressions, tolerance),
        tolerance=tolerance,
        before=_side(old),
        after=_side(new),
        regressions=regressions,
        new_errors=new_errors(old, new),
        levels=levels,
        warnings=_differences(before.fold, after.fold) + _gaps(old, new, levels) + doubts,
        exit_code=int(VERDICT_EXITS.get(verdict, Exit.INCONCLUSIVE)),
    )


def _side(summary: Summary) -> Side:
    return Side(**{name: getattr(summary, name) for name in Side.__struct_fields__})


def _shared_levels(before: Fold, after: Fold, tolerance: float) -> list[_Shared]:
    later = by_level(after)
    pairs = [(load, old, later[load]) for load, old in by_level(before).items() if load in later]
    return [_Shared(load, old, new, slowdowns(load, old, new, tolerance)) for load, old, new in pairs]


def _level(shared: _Shared) -> ComparedLevel:
    load, old, new, found = shared
    return ComparedLevel(
        load=load or None,
        verdicts=[old.verdict, new.verdict],
        regressions=[_slower(slower) for slower in found if not slower.blurred],
        ttft_ms=[_median(old.stats.ttft), _median(new.stats.ttft)],
        tpot_ms=[_median(old.stats.tpot), _median(new.stats.tpot)],
        latency_ms=[_median(old.stats.latency), _median(new.stats.latency)],
        output_tokens_per_s=[old.output_tokens_per_s, new.output_tokens_per_s],
    )


def _median(digest: TDigest) -> float | None:
    return None if digest.is_empty() else round(digest.median(), 3)


def _worse(regression: Regression, new: Summary) -> str:
    match regression:
        case NowFails(whole_run_passed):
            return f"{'It' if whole_run_passed else 'That level'} passed before. {new.message}"
        case LevelFell(before, after):
            return f"The first failing level fell from {before:,} to {after:,}."
        case MoreErrors(was, now):
            return f"The error rate rose from {was:.2%} to {now:.2%}."
        case LessAvailable(was, now):
            return f"Availability fell from {was:.2%} to {now:.2%}."
        case NewError(example):
            return f"New error: {one_line(str(example))}"
        case Slower():
            return _slower(regression)


def _slower(slower: Slower) -> str:
    where = f"At a load of {slower.load:g}, the" if slower.load else "The"
    change = show_change(slower.measure, slower.before, slower.after)
    return " ".join(filter(None, (where, slower.statistic, change))) + "."


def _blurred(slower: Slower) -> str:
    return f"{_slower(slower)} loadgen was held up in the later run, which could explain that."


def _headline(verdict: Verdict, old: Summary, new: Summary, regressions: list[str], tolerance: float) -> str:
    if regressions:
        return f"The later run is worse. {regressions[0]}"
    if new.verdict not in DECIDED:
        return "No regression so far, but the later run did not reach a verdict."
    if verdict != "passed":
        return "The later run failed, and the earlier one has no verdict to compare it with."
    fine = f"No regression beyond {tolerance:.0%} and noise."
    if not new.failure:
        return fine
    if old.failure:
        return f"{fine} The later run still failed."
    return f"{fine} The later run failed beyond the levels that the earlier one tried."


def _gaps(old: Summary, new: Summary, levels: list[ComparedLevel]) -> list[str]:
    runs = {"earlier": old, "later": new}
    found = [f"The {name} run has no verdict of its own." for name, run in runs.items() if run.verdict not in DECIDED]
    if not levels:
        found.append("The runs share no load level, so their speed is not compared.")
    return found


def _differences(before: Fold, after: Fold) -> list[str]:
    old = _traits(before)
    new = _traits(after)
    differing = ", ".join(name for name in old if old[name] != new[name])
    return [f"The workloads differ ({differing}), so the figures may not be comparable."] if differing else []


def _traits(fold: Fold) -> dict[str, object]:
    run = fold.run
    requests = None
    if run.workload:
        requests = run.workload.digest or (run.workload.profile or {}).get("requests")
    return {
        "command": run.command,
        "requests": requests,
        "context window": run.calibration and run.calibration.window,
        "API": run.dialect and run.dialect.api,
        "model": run.dialect and run.dialect.model,
        **{name: run.settings.get(name) for name in _SHAPING},
    }
