"""What stands under a comparison's verdict."""

from collections.abc import Iterator

from loadgen.model.comparison import ComparedRun, Comparison
from loadgen.report.compared.words import pair_of, trade_off
from loadgen.report.facts import Fact, under_one_label
from loadgen.text import one_line

_WIDTH = 400
_REGRESSIONS_LISTED = 3  # of each run: the last ones, which are at the highest load
_NEW_ERRORS_LISTED = 5


def comparison_facts(comparison: Comparison) -> list[Fact]:
    found = _runs(comparison)
    for place in range(1, len(comparison.runs)):
        found += _findings(comparison, place)
    return [Fact(label, one_line(text, _WIDTH)) for label, text in found]


def _runs(comparison: Comparison) -> list[Fact]:
    baseline, *later = comparison.runs
    if comparison.is_pair:
        return [Fact("Before", _told(baseline)), Fact("After", _told(later[0]))]
    lines = [f"{run.name}: {_told(run)}" for run in comparison.runs]
    return [Fact("Baseline", lines[0]), *under_one_label("Later", lines[1:])]


def _told(run: ComparedRun) -> str:
    return f"{run.message} ({run.run_dir})"


def _findings(comparison: Comparison, place: int) -> Iterator[Fact]:
    run = comparison.runs[place]
    pair = pair_of([each.name for each in comparison.runs], place)
    in_headline = comparison.regressions[:1]
    others = [text for text in map(pair.about, run.regressions) if text not in in_headline]
    for text in others[-_REGRESSIONS_LISTED:]:
        yield Fact("Worse", text)
    if run.gain and run.trade_offs:
        yield Fact("Trade-off", trade_off(pair.opening(pair.new), run.gain, run.trade_offs[0]))
    for group in run.new_errors[:_NEW_ERRORS_LISTED]:
        yield Fact("New error", pair.about(f"{group.example} ({group.count:,} × {group.outcome})"))
