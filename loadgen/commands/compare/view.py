"""A comparison's tables, as plain text."""

from collections.abc import Callable, Iterator

from loadgen.commands.compare.summary import pair_of, trade_off
from loadgen.model.comparison import ComparedLevel, ComparedRun, Comparison, Pair
from loadgen.model.summary import SloResult
from loadgen.model.trial import AXES, Axis
from loadgen.report.cells import MARKS, milliseconds, number, result_text
from loadgen.report.facts import Fact, under_one_label
from loadgen.report.tables import Table, totals_cells
from loadgen.text import one_line

# What stands under a comparison's verdict.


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


# A comparison's tables, as plain text.


_FIGURES = ["TTFT p50", "TPOT p50", "latency p50", "tokens/s"]
_AGAINST = {None: "baseline", "passed": "✓ no worse", "failed": "✗ worse", "inconclusive": "? in doubt"}
_NAME_WIDTH = 60


def ranking_table(comparison: Comparison) -> Table:
    """Two runs that are no ramps have their figures in the table of levels, and get no rows here."""
    if comparison.axis:
        return _capacity_table(comparison, AXES[comparison.axis])
    rows = [] if comparison.is_pair else [_totals_row(run) for run in comparison.in_order]
    return Table("Runs", ["rank", "name", "result", "verdict", *_FIGURES], rows)


def level_tables(comparison: Comparison) -> list[Table]:
    """One for each later run."""
    baseline, *later = comparison.runs
    return [
        Table(
            "Before → after" if comparison.is_pair else f"{baseline.name} → {run.name}",
            ["load", "result", *_FIGURES],
            [_level_row(level) for level in run.levels],
        )
        for run in later
    ]


def _opening(run: ComparedRun) -> list[str]:
    return [number(run.rank), one_line(run.name, _NAME_WIDTH), _AGAINST[run.against_baseline]]


def _totals_row(run: ComparedRun) -> list[str]:
    cells = totals_cells(run.totals)
    return [*_opening(run), result_text(run.verdict), cells.ttft_p50, cells.tpot_p50, cells.latency_p50, cells.rate]


def _capacity_table(comparison: Comparison, axis: Axis) -> Table:
    slos = sorted({slo for run in comparison.runs for slo in run.slos})
    header = ["rank", "name", "result", axis.label, "fails at", "requests/s", "tokens/s", *slos, "breaks next"]
    rows = [[*_opening(run), *_levels(run, axis), *_delivered(run, slos)] for run in comparison.in_order]
    return Table("Capacity within the SLOs" if slos else "Capacity", header, rows)


def _levels(run: ComparedRun, axis: Axis) -> list[str]:
    failing = axis.number(run.first_failing_level) if run.first_failing_level else "-"
    if not run.highest_passing_level:
        return ["none", failing]
    passing = axis.number(run.highest_passing_level)
    if not run.first_failing_level:
        passing = f"≥ {passing}"
    if band := run.capacity and run.capacity.band:
        passing += f" ({'..'.join(map(axis.number, band))})"
    return [passing, failing]


def _delivered(run: ComparedRun, slos: list[str]) -> list[str]:
    capacity = run.capacity
    if not capacity:
        return ["-", "-", *("-" for _ in slos), "-"]
    values = {result.slo: _slo_value(result) for result in capacity.slos}
    rates = [number(capacity.requests_per_s), number(capacity.output_tokens_per_s)]
    return [*rates, *(values.get(slo, "-") for slo in slos), one_line(capacity.breaks_next or "-")]


def _slo_value(result: SloResult) -> str:
    return milliseconds(result.value) if result.statistic else number(result.value)


def _level_row(level: ComparedLevel) -> list[str]:
    marks = " → ".join(MARKS[verdict] for verdict in level.verdicts)
    return [
        number(level.load),
        f"{marks} slower" if level.regressions else marks,
        _change(level.ttft_ms, milliseconds),
        _change(level.tpot_ms, milliseconds),
        _change(level.latency_ms, milliseconds),
        _change(level.output_tokens_per_s, number),
    ]


def _change(values: Pair, show: Callable[[float | None], str]) -> str:
    old, new = values
    if old and new:
        return f"{show(old)} → {show(new)} ({new / old - 1:+.0%})"
    return f"{show(old)} → {show(new)}"
