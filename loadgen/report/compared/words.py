"""The sentences about one later run and the baseline."""

from collections.abc import Sequence
from typing import NamedTuple

from loadgen.model.axis import CONCURRENCY
from loadgen.model.comparison import (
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
    Slowdown,
    Slower,
    SlowerOverall,
    Unsettled,
    WindowFell,
)
from loadgen.model.summary import DECIDED
from loadgen.report.words.answers import looked
from loadgen.report.words.reasons import show_change
from loadgen.text import one_line
from loadgen.verdict.breaking import is_untried
from loadgen.verdict.comparison import Weighed
from loadgen.verdict.entrant import Entrant
from loadgen.verdict.speed import ENOUGH_ROUNDS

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


def ruling(pair: Pair, old: Entrant, new: Entrant, weighed: Weighed, tolerance: float) -> str:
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


def _unsettled(pair: Pair, doubt: Unsettled, new: Entrant) -> str:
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


def _failure(pair: Pair, old: Entrant, new: Entrant) -> str:
    """Why a run that failed is no regression. A ramp that found its capacity needs no excuse."""
    subject = pair.opening(pair.new)
    if not new.summary.failure:
        return ""
    if old.summary.failure:
        return "" if new.capacity and new.summary.failure.family == "slo" else f"{subject} still failed."
    if is_untried(old, new):
        return f"{subject} failed beyond the levels that {pair.old} tried."
    return f"{subject} failed where {pair.old} passed, with figures that differ by no more than tolerance or noise."


def gaps(pair: Pair, old: Entrant, new: Entrant, weighed: Weighed) -> list[str]:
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


def worse(regression: Regression, new: Entrant) -> str:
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
            return f"The share of answers that {looked(check)} rose from {was:.1%} to {now:.1%}."
        case LessAvailable(was, now):
            return f"Availability fell from {was:.2%} to {now:.2%}."
        case NewError(example):
            return f"New error: {one_line(str(example))}"
        case Slower() | SlowerOverall():
            return slower(regression, new)


def slower(slowdown: Slowdown, new: Entrant) -> str:
    if isinstance(slowdown, SlowerOverall):
        return f"Over {slowdown.levels} levels, the {_FIGURES[slowdown.measure]} rose by {slowdown.growth:.0%}."
    change = show_change(slowdown.measure, slowdown.before, slowdown.after)
    return " ".join(filter(None, (_where(slowdown.load, new), slowdown.statistic, change))) + "."


def _where(level: float, run: Entrant) -> str:
    if not level:
        return "The"
    return f"At a load of {level:g}, the" if run.axis == CONCURRENCY else f"At {run.axis.say(level)}, the"


def _blurred(pair: Pair, slowdown: Slowdown, new: Entrant) -> str:
    return f"{slower(slowdown, new)} loadgen was held up in {pair.new}, which could explain that."
