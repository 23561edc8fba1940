"""comparison.json: runs side by side, ranked, and whether a later one is worse than the first."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fastdigest import TDigest

from loadgen.commands.compare.ranking import ranks_of
from loadgen.commands.compare.regressions import ENOUGH_ROUNDS, Weighed, is_untried, new_errors, weigh
from loadgen.commands.compare.runs import RunFigures, Shared, entrant_of
from loadgen.errors import Exit, UsageError
from loadgen.model.comparison import (
    ComparedLevel,
    ComparedRun,
    Comparison,
    Gain,
    LessAvailable,
    LevelFell,
    MayBeSlower,
    MoreErrors,
    MoreSuspects,
    NewError,
    NothingToCompare,
    NotReached,
    NowFails,
    Regression,
    Side,
    Slowdown,
    Slower,
    SlowerOverall,
    Unsettled,
    WindowFell,
)
from loadgen.model.summary import DECIDED, Verdict
from loadgen.model.trial import AXES, CONCURRENCY, RATE, Axis
from loadgen.report.cells import number
from loadgen.report.command import VERDICT_EXITS, CommandReport
from loadgen.report.reasons import how_it_looked, show_change
from loadgen.report.summary import summarize
from loadgen.store.state import RunState
from loadgen.text import one_line, printable

# Short names that tell the runs of a comparison apart.


BEFORE_AND_AFTER = ("before", "after")


def names_of(folders: Sequence[Path]) -> list[str]:
    """As few of each path's last parts as it takes. A folder that is given twice gets its place too."""
    paths = [Path(os.path.abspath(folder)) for folder in folders]
    names = [printable(_shortest(path, paths)) for path in paths]
    return [f"{name} #{place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]


def _shortest(path: Path, paths: list[Path]) -> str:
    others = [other for other in paths if other != path]
    for count in range(1, len(path.parts)):
        tail = path.parts[-count:]
        if all(other.parts[-count:] != tail for other in others):
            return "/".join(tail)
    return str(path)


# A comparison's message. Ramps lead with their capacity.


_LEADERS_NAMED = 4


def headline(comparison: Comparison, ruling: str) -> str:
    return " ".join(filter(None, (_lead(comparison), ruling)))


def _lead(comparison: Comparison) -> str:
    if not comparison.ranking:
        return ""
    if not comparison.axis:
        return _quickest(comparison)
    axis = AXES[comparison.axis]
    capacity = "capacity within the SLOs" if comparison.runs[0].slos else "capacity"
    if not any(run.capacity for run in comparison.runs):
        return "No run has a passing level."
    if comparison.is_pair:
        before, after = (_level_text(run, axis) for run in comparison.runs)
        return (
            f"The {capacity} is {after}, as before."
            if before == after
            else f"The {capacity} went from {before} to {after}."
        )
    leaders = _leaders(comparison)
    best = leaders[0]
    if len(leaders) == 1:
        return f"{best.name} has the highest {capacity}: {_figures(best, axis)}."
    tie = f"{_listed(leaders)} share the highest {capacity}, as far as these runs can tell."
    return f"{tie} {best.name} has {_figures(best, axis)}."


def _quickest(comparison: Comparison) -> str:
    leaders = _leaders(comparison)
    if comparison.is_pair or len(leaders) == len(comparison.runs):
        return ""
    return f"{_listed(leaders)} {'ranks' if len(leaders) == 1 else 'rank'} first."


def _leaders(comparison: Comparison) -> list[ComparedRun]:
    return [run for run in comparison.in_order if run.rank == 1]


def _listed(runs: list[ComparedRun]) -> str:
    names = [run.name for run in runs]
    if len(names) > _LEADERS_NAMED:
        names[_LEADERS_NAMED - 1 :] = [f"{len(names) - _LEADERS_NAMED + 1} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _level_text(run: ComparedRun, axis: Axis) -> str:
    if not run.highest_passing_level:
        return "none"
    level = axis.say(run.highest_passing_level)
    return level if run.first_failing_level else f"{level} or more"


def _figures(run: ComparedRun, axis: Axis) -> str:
    level = _level_text(run, axis)
    if not run.capacity:
        return level
    tokens = f"{number(run.capacity.output_tokens_per_s)} tokens/s"
    if run.capacity.users is None:  # the level is the rate
        return f"{level}, at {tokens}"
    return f"{level}, at {number(run.capacity.requests_per_s)} requests/s and {tokens}"


# What keeps runs from being like for like.


# The options that change what a figure means.
_SHAPING = (
    "concurrency",
    "stream",
    "output_tokens",
    "param",
    "rate",
    "arrivals",
    "think_time",
    "rounds",
    "level_duration",
    "speed",
    "time_unit",
)


def check_axes(names: Sequence[str], runs: Sequence[RunFigures]) -> None:
    """64 users and 64 prompt tokens are no shared level."""
    if all(run.axis == CONCURRENCY for run in runs):
        return
    axes = [_axis_of(run) for run in runs]
    for name, axis in zip(names, axes, strict=True):
        if axis != axes[0]:
            raise UsageError(
                f"{names[0]} has levels of {axes[0].label} and {name} has levels of {axis.label}, "
                "so they cannot be compared.",
                "Compare ramps that have the same --axis.",
            )


def _axis_of(run: RunFigures) -> Axis:
    at_a_rate = not run.is_ramp and any(trial.rate for trial in run.summary.trials)
    return RATE if at_a_rate else run.axis


def notices(before: RunState, after: RunState) -> list[str]:
    found = []
    old = _traits(before)
    new = _traits(after)
    differing = ", ".join(name for name in old if old[name] != new[name])
    if differing and before.trials and after.trials:  # a run that ended in preflight has stored few of them
        found.append(f"The workloads differ ({differing}), so the figures may not be comparable.")
    if _slos(before) != _slos(after):
        found.append(f"The SLOs differ ({_slos(before)}, against {_slos(after)}), so the runs are not ranked.")
    return found


def _slos(state: RunState) -> str:
    return " and ".join(sorted({slo.text for slo in state.rules.slos})) or "none"


def _traits(state: RunState) -> dict[str, object]:
    run = state.run
    requests = None
    if run.workload:
        requests = run.workload.digest or (run.workload.profile or {}).get("requests")
    return {
        "command": run.command,
        "requests": requests,
        "columns": run.settings.get("column") or None,  # older runs have none stored
        "context window": run.calibration and run.calibration.window,
        "API": run.dialect and run.dialect.api,
        "model": run.dialect and run.dialect.model,
        **{name: run.settings.get(name) for name in _SHAPING},
    }


# The sentences about one later run and the baseline.


_FIGURES = {"ttft_ms": "mean TTFT", "tpot_ms": "median TPOT", "latency_ms": "mean latency"}
_GAINS = {Gain.CAPACITY: "has the higher capacity", Gain.THROUGHPUT: "gets through the highest shared load sooner"}
_SAME_MEDIAN = "The usual request is not clearly slower, so look for shorter answers or a few very slow ones."


class Pair(NamedTuple):
    """What the baseline and a later run are called. Two runs need no names."""

    old: str = "the earlier run"
    new: str = "the later run"
    named: bool = False

    def about(self, text: str) -> str:
        return f"{self.new}: {text}" if self.named else text

    def opening(self, name: str) -> str:
        """A folder's name keeps its case."""
        return name if self.named else name.capitalize()


def pair_of(names: Sequence[str], place: int) -> Pair:
    return Pair(names[0], names[place], named=True) if len(names) > 2 else Pair()


def verdict_sentence(pair: Pair, old: RunFigures, new: RunFigures, weighed: Weighed, tolerance: float) -> str:
    """`new` is the run that decides, so where it passed, all did."""
    subject = pair.opening(pair.new)
    if weighed.regressions:
        than = f" than {pair.old}" if pair.named else ""
        return f"{subject} is worse{than}. {worse(weighed.regressions[0], new)}"
    if weighed.blurred:
        return _blurred(pair, weighed.blurred[0], new)
    if weighed.other_slos:
        return f"{subject} fails sooner, but by an SLO that {pair.old} was not held to. Run both with the same --slo."
    if new.summary.verdict not in DECIDED:
        return f"No regression so far, but {pair.new} did not reach a verdict."
    if weighed.unsettled:
        return _unsettled(pair, weighed.unsettled, new)
    if weighed.verdict != "passed":
        return f"{subject} failed, and {pair.old} has no verdict to compare it with."
    if pair.named:
        return f"No regression against {pair.old} beyond {tolerance:.0%} and noise."
    return " ".join(filter(None, (f"No regression beyond {tolerance:.0%} and noise.", _failure(pair, old, new))))


def _unsettled(pair: Pair, doubt: Unsettled, new: RunFigures) -> str:
    subject = pair.opening(pair.new)
    more = f"Send at least {ENOUGH_ROUNDS} requests for each user."
    match doubt:
        case MayBeSlower(measure, growth, has_little_data):
            why = f"There is too little data to be sure. {more}" if has_little_data else _SAME_MEDIAN
            change = f"throughput fell by {1 - 1 / (1 + growth):.0%}"
            if measure in _FIGURES:
                change = f"{_FIGURES[measure]} rose by {growth:.0%}"
            return f"{subject} may be worse: its {change}. {why}"
        case NotReached(before, after):
            return (
                f"{subject} ended at {new.axis.say(after)}, so it does not show that {new.axis.say(before)} "
                "still passes. Run both over the same range."
            )
        case NothingToCompare(shares_level=True):
            return f"The runs have too few answers to compare. {more}"
        case NothingToCompare():
            return "The runs share no load level, so they cannot be compared. Run both with the same load."


def _failure(pair: Pair, old: RunFigures, new: RunFigures) -> str:
    """Why a run that failed is no regression. A ramp that found its capacity needs no excuse."""
    subject = pair.opening(pair.new)
    if not new.summary.failure:
        return ""
    if old.summary.failure:
        return "" if new.capacity and new.summary.failure.family == "slo" else f"{subject} still failed."
    if is_untried(old, new):
        return f"{subject} failed beyond the levels that {pair.old} tried."
    return f"{subject} failed where {pair.old} passed, with figures that differ by no more than tolerance or noise."


def gaps(pair: Pair, old: RunFigures, new: RunFigures, weighed: Weighed) -> list[str]:
    """What could not be settled."""
    runs = {pair.old: old, pair.new: new}
    undecided = [name for name, run in runs.items() if run.summary.verdict not in DECIDED]
    found = [f"{pair.opening(name)} has no verdict of its own." for name in undecided]
    if not weighed.levels:
        found.append(pair.about("The runs share no load level, so their speed is not compared."))
    if pair.named and weighed.verdict == "passed" and not old.summary.failure and new.summary.failure:
        found.append(_failure(pair, old, new))
    return found + [_blurred(pair, slowdown, new) for slowdown in weighed.blurred]


def trade_off(subject: str, gain: Gain, price: str) -> str:
    return f"{subject} {_GAINS[gain]}, so its slower requests are no regression. {price}"


def worse(regression: Regression, new: RunFigures) -> str:
    match regression:
        case NowFails(whole_run_passed):
            return f"{'It' if whole_run_passed else 'That level'} passed before. {new.summary.message}"
        case LevelFell(before, after):
            return f"The first failing level fell from {new.axis.number(before)} to {new.axis.number(after)}."
        case MoreErrors(was, now):
            return f"The error rate rose from {was:.2%} to {now:.2%}."
        case WindowFell(longer, shorter):
            return f"The context window fell from {longer:,} to {shorter:,} tokens."
        case MoreSuspects(check, was, now):
            return f"The share of answers that {how_it_looked(check)} rose from {was:.1%} to {now:.1%}."
        case LessAvailable(was, now):
            return f"Availability fell from {was:.2%} to {now:.2%}."
        case NewError(example):
            return f"New error: {one_line(str(example))}"
        case Slower() | SlowerOverall():
            return slower_sentence(regression, new)


def slower_sentence(slowdown: Slowdown, new: RunFigures) -> str:
    if isinstance(slowdown, SlowerOverall):
        return f"Over {slowdown.levels} levels, the {_FIGURES[slowdown.measure]} rose by {slowdown.growth:.0%}."
    change = show_change(slowdown.measure, slowdown.before, slowdown.after)
    return " ".join(filter(None, (_where(slowdown.load, new), slowdown.statistic, change))) + "."


def _where(level: float, run: RunFigures) -> str:
    if not level:
        return "The"
    return f"At a load of {level:g}, the" if run.axis == CONCURRENCY else f"At {run.axis.say(level)}, the"


def _blurred(pair: Pair, slowdown: Slowdown, new: RunFigures) -> str:
    return f"{slower_sentence(slowdown, new)} loadgen was held up in {pair.new}, which could explain that."


# comparison.json: runs side by side, ranked, and whether a later one is worse than the first.


_WORST_FIRST: tuple[Verdict, ...] = ("failed", "inconclusive", "passed")


class LoadedRun(NamedTuple):
    state: RunState
    command_report: CommandReport


class _Later(NamedTuple):
    """A run that was held against the baseline."""

    run: RunFigures
    pair: Pair
    weighed: Weighed


def compare_runs(contenders: Sequence[LoadedRun], tolerance: float, command: str) -> Comparison:
    """The first is the baseline."""
    runs = [
        entrant_of(state, summarize(state, command_report), command_report.by_level)
        for state, command_report in contenders
    ]
    names = names_of([state.folder for state, _ in contenders])
    check_axes(names, runs)
    baseline = runs[0]
    later = [
        _Later(run, pair_of(names, place), weigh(baseline, run, tolerance, len(runs) - 1))
        for place, run in enumerate(runs[1:], 1)
    ]
    rows = [_row(names[0], baseline)]
    rows += [_later_row(name, baseline, each) for name, each in zip(names[1:], later, strict=True)]
    ranks = ranks_of(runs, tolerance)
    for place, rank in ranks.items():
        rows[place].rank = rank
    # The keys for two runs describe the one that decides.
    decider = min(range(len(later)), key=lambda place: _WORST_FIRST.index(later[place].weighed.verdict))
    worst = later[decider]
    verdict = worst.weighed.verdict
    comparison = Comparison(
        command=command,
        verdict=verdict,
        message="",
        tolerance=tolerance,
        before=_side(baseline),
        after=_side(worst.run),
        regressions=[
            each.pair.about(text) for each, row in zip(later, rows[1:], strict=True) for text in row.regressions
        ],
        new_errors=rows[decider + 1].new_errors,
        levels=rows[decider + 1].levels,
        axis=baseline.axis.name if all(run.is_ramp for run in runs) else None,
        ranking=[names[place] for place in ranks],
        runs=rows,
        warnings=_warnings(contenders, baseline, later),
        exit_code=int(VERDICT_EXITS.get(verdict, Exit.INCONCLUSIVE)),
    )
    ruling = verdict_sentence(worst.pair, baseline, worst.run, worst.weighed, tolerance)
    comparison.message = headline(comparison, ruling)
    return comparison


def _side(run: RunFigures) -> Side:
    return Side(**{name: getattr(run.summary, name) for name in Side.__struct_fields__})


def _row(name: str, run: RunFigures) -> ComparedRun:
    summary = run.summary
    return ComparedRun(
        name=name,
        run_dir=summary.run_dir,
        command=summary.command,
        verdict=summary.verdict,
        message=summary.message,
        slos=run.slos,
        highest_passing_level=run.passing,
        first_failing_level=run.failing,
        capacity=run.capacity,
        totals=summary.totals,
    )


def _later_row(name: str, baseline: RunFigures, later: _Later) -> ComparedRun:
    run, _, weighed = later
    row = _row(name, run)
    row.against_baseline = weighed.verdict
    row.regressions = [worse(regression, run) for regression in weighed.regressions]
    row.gain = weighed.gain
    row.trade_offs = [slower_sentence(slowdown, run) for slowdown in weighed.trade_offs]
    row.new_errors = new_errors(baseline.summary, run.summary)
    row.levels = [_level(shared, later) for shared in weighed.levels]
    return row


def _level(shared: Shared, later: _Later) -> ComparedLevel:
    level, old, new = shared
    found = [each for each in later.weighed.regressions if isinstance(each, Slower) and each.load == level]
    return ComparedLevel(
        load=level or None,
        verdicts=[old.merged.verdict, new.merged.verdict],
        regressions=[slower_sentence(slower, later.run) for slower in found],
        ttft_ms=[_median(old.stats.ttft), _median(new.stats.ttft)],
        tpot_ms=[_median(old.stats.tpot), _median(new.stats.tpot)],
        latency_ms=[_median(old.stats.latency), _median(new.stats.latency)],
        output_tokens_per_s=[old.merged.output_tokens_per_s, new.merged.output_tokens_per_s],
    )


def _median(digest: TDigest) -> float | None:
    return None if digest.is_empty() else round(digest.median(), 3)


def _warnings(contenders: Sequence[LoadedRun], baseline: RunFigures, later: list[_Later]) -> list[str]:
    found: list[str] = []
    for contender, (run, pair, weighed) in zip(contenders[1:], later, strict=True):
        found += map(pair.about, notices(contenders[0].state, contender.state))
        found += gaps(pair, baseline, run, weighed)
    return list(dict.fromkeys(found))
