"""Builds a comparison's document: the runs, what got worse, and their figures side by side."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from loadgen.commands.compare.summary import LoadedRun
from loadgen.commands.ramp.view import LEVEL_CHARTS_CAPTION
from loadgen.model.comparison import BeforeAndAfter, ComparedLevel, ComparedRun, Comparison, Gain
from loadgen.model.trial import AXES, Axis
from loadgen.report.cells import MARKS, milliseconds, number, result_text, slo_value
from loadgen.report.charts.levels import Mark, level_charts
from loadgen.report.charts.parts import style_of
from loadgen.report.charts.timelines import timeline_charts
from loadgen.report.command import table_section
from loadgen.report.document import Detail, Document, Fact, Section, Tile, badge_for
from loadgen.report.tables import RowStyle, Table, totals_cells
from loadgen.store.folder import REPORT
from loadgen.text import one_line
from loadgen.verdict.ramp import by_level

_FIGURES = ["TTFT p50", "TPOT p50", "latency p50", "tokens/s"]
_AGAINST_BASELINE = {None: "baseline", "passed": "✓ no worse", "failed": "✗ worse", "inconclusive": "? cannot tell"}
_GAINS = {Gain.CAPACITY: "has the higher capacity", Gain.THROUGHPUT: "has more throughput at the highest common level"}
_LEVELS_CAPTION = (
    "Each row puts together all trials at one level, so it can differ a little from the capacity above, "
    "which is from the largest trial."
)
_NAME_WIDTH = 60
_REGRESSIONS_LISTED = 3  # for each run. They are the last ones, which are at the highest load.
_NEW_ERRORS_LISTED = 5
_MOST_TILES = 6  # as many as fit one line


def comparison_document(runs: Sequence[LoadedRun], comparison: Comparison, folder: Path | None = None) -> Document:
    """`folder` is where the page will be written. The links to the runs start from there."""
    baseline, *later = comparison.runs
    facts = [_run_fact(run, run is baseline, folder) for run in comparison.runs]
    facts += [fact for run in later for fact in _changes(run, comparison)]
    # With many runs, the terminal shows the levels of only those that are worse.
    level_sections = [
        table_section(
            _levels_table(baseline, run),
            Detail.CLOSING_SCREEN if comparison.is_pair or run.regressions else Detail.PAGE,
            _LEVELS_CAPTION if comparison.axis else "",
        )
        for run in later
    ]
    return Document(
        command=comparison.command,
        verdict=comparison.verdict,
        badge=badge_for(comparison.verdict),
        headline=comparison.message,
        tiles=_tiles(comparison),
        facts=facts,
        notes=comparison.warnings,
        sections=[_ranking_section(comparison), partial(_charts_section, runs, comparison), *level_sections],
        page=comparison.report or None,
    )


def _run_fact(run: ComparedRun, is_baseline: bool, folder: Path | None) -> Fact:
    """Return the run's own result, under its name. The name links to the run's page."""
    page = Path(run.run_dir, REPORT)
    link = os.path.relpath(page.resolve(), folder.resolve()) if folder and page.is_file() else ""
    role = "The baseline. " if is_baseline else ""
    return Fact(run.name, f"{role}{run.message}", link=link)


def _changes(run: ComparedRun, comparison: Comparison) -> Iterator[Fact]:
    prefix = "" if comparison.is_pair else f"{run.name}: "
    in_headline = comparison.regressions[:1]
    others = [prefix + text for text in run.regressions if prefix + text not in in_headline]
    for text in others[-_REGRESSIONS_LISTED:]:
        yield Fact("Worse", text)
    if run.gain and run.trade_offs:
        reason = f"{run.name} {_GAINS[run.gain]}, so its slower requests do not count as a regression."
        yield Fact("Trade-off", f"{reason} {run.trade_offs[0]}")
    for group in run.new_errors[:_NEW_ERRORS_LISTED]:
        yield Fact("New error", f"{prefix}{group.example} ({group.count:,} × {group.outcome})", "quoted")


def _tiles(comparison: Comparison) -> list[Tile]:
    if not comparison.axis:
        return []
    axis = AXES[comparison.axis]
    runs = comparison.runs if comparison.is_pair else comparison.in_order[:_MOST_TILES]
    return [Tile(f"{run.name}: highest passing {axis.label}", _highest_passing(run, axis)) for run in runs]


def _highest_passing(run: ComparedRun, axis: Axis) -> str:
    if not run.highest_passing_level:
        return "none"
    level = axis.number(run.highest_passing_level)
    return level if run.first_failing_level else f"≥ {level}"


def _ranking_section(comparison: Comparison) -> Section:
    caption = "Runs share a rank if they differ by no more than the tolerance, or than noise could explain."
    runs = comparison.in_order
    if comparison.axis:
        slos = sorted({slo for run in runs for slo in run.slos})
        axis = AXES[comparison.axis]
        title = "Capacity within the SLOs" if slos else "Capacity"
        columns = [axis.label, "fails at", "requests/s", "tokens/s", *slos, "limited by"]
        cells = [_capacity_cells(run, axis, slos) for run in runs]
        caption += " The figures are those of the highest passing level."
        if any(run.capacity and run.capacity.band for run in runs):
            caption += " Among the levels in brackets, noise can decide whether a trial passes."
    elif comparison.is_pair:  # the table of levels has all of their figures
        return Section("Runs")
    else:
        title = "Runs"
        columns = [*_FIGURES, "its own verdict"]
        cells = [_load_cells(run) for run in runs]
    opening = ["rank", "run", "result"]
    rows = [
        [number(run.rank), one_line(run.name, _NAME_WIDTH), _AGAINST_BASELINE[run.against_baseline], *rest]
        for run, rest in zip(runs, cells, strict=True)
    ]
    styles = [RowStyle("bad" if run.against_baseline == "failed" else "") for run in runs]
    figures = [0, *range(len(opening), len(opening) + len(columns) - 1)]
    return table_section(Table(title, opening + columns, rows, styles, figures), Detail.CLOSING_SCREEN, caption)


def _load_cells(run: ComparedRun) -> list[str]:
    cells = totals_cells(run.totals)
    return [cells.ttft_p50, cells.tpot_p50, cells.latency_p50, cells.tokens_per_s, result_text(run.verdict)]


def _capacity_cells(run: ComparedRun, axis: Axis, slos: list[str]) -> list[str]:
    passing = _highest_passing(run, axis)
    failing = axis.number(run.first_failing_level) if run.first_failing_level else "-"
    capacity = run.capacity
    if not capacity:
        return [passing, failing, "-", "-", *("-" for _ in slos), "-"]
    if capacity.band:
        passing += f" ({'..'.join(map(axis.number, capacity.band))})"
    measured = {result.slo: slo_value(result) for result in capacity.slos}
    rates = [number(capacity.requests_per_s), number(capacity.output_tokens_per_s)]
    return [passing, failing, *rates, *(measured.get(slo, "-") for slo in slos), one_line(capacity.breaks_next or "-")]


def _levels_table(baseline: ComparedRun, run: ComparedRun) -> Table:
    header = ["load", "result", *_FIGURES]
    styles = [RowStyle("bad" if level.regressions else "") for level in run.levels]
    rows = [_level_row(level) for level in run.levels]
    return Table(f"{baseline.name} → {run.name}", header, rows, styles, figures=[0, *range(2, len(header))])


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


def _change(values: BeforeAndAfter, show: Callable[[float | None], str]) -> str:
    old, new = values
    if old and new:
        return f"{show(old)} → {show(new)} ({new / old - 1:+z.0%})"
    return f"{show(old)} → {show(new)}"


def _charts_section(runs: Sequence[LoadedRun], comparison: Comparison) -> Section:
    states = {row.name: run.state for row, run in zip(comparison.runs, runs, strict=True)}
    if not any(run.is_ramp for run in runs):
        return Section("Over time", "Drag across a chart to zoom them all.", charts=timeline_charts(states, None))
    baseline = runs[0].state
    same_slos = all(run.slos == comparison.runs[0].slos for run in comparison.runs)
    # More than two labels would overlap. The colours tell the lines apart.
    marks = [
        Mark(run.first_failing_level, f"{run.name} fails" if comparison.is_pair else "", style_of(place).colour)
        for place, run in enumerate(comparison.runs)
    ]
    label = AXES[baseline.asked.axis].label
    levels = {name: by_level(state) for name, state in states.items()}
    charts = level_charts(levels, baseline.rules.slos if same_slos else [], marks, label)
    caption = f"{LEVEL_CHARTS_CAPTION} A dashed vertical line marks the level at which a run first fails."
    return Section(f"By {label}", caption, charts=charts, charts_side_by_side=True)
