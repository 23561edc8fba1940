"""A comparison's report.html. This module is imported only when a page is drawn."""

from collections.abc import Sequence

from loadgen.commands.compare.summary import BEFORE_AND_AFTER, LoadedRun
from loadgen.commands.compare.view import comparison_facts, level_tables, ranking_table
from loadgen.model.comparison import Comparison
from loadgen.model.trial import AXES
from loadgen.report.charts.levels import Mark, level_charts
from loadgen.report.charts.parts import Chart, style_of
from loadgen.report.charts.timelines import timeline_charts
from loadgen.report.command import Tile
from loadgen.report.html import render
from loadgen.store.state import RunState
from loadgen.verdict.ramp import by_level

_MOST_TILES = 6  # as many as fit one line


def comparison_page(contenders: Sequence[LoadedRun], comparison: Comparison) -> str:
    names = BEFORE_AND_AFTER if comparison.is_pair else [run.name for run in comparison.runs]
    folds = {name: state for name, (state, _) in zip(names, contenders, strict=True)}
    if any(command_report.by_level for _, command_report in contenders):
        sections = {"levels": _level_charts(folds, comparison)}
    else:
        sections = {"time": timeline_charts(folds, None)}
    return render(
        "comparison.html",
        sections,
        result=comparison,
        reproduced=False,
        facts=comparison_facts(comparison),
        tiles=_tiles(comparison),
        ranking=ranking_table(comparison),
        tables=[table for table in level_tables(comparison) if table.rows],
    )


def _level_charts(folds: dict[str, RunState], comparison: Comparison) -> list[Chart]:
    baseline = next(iter(folds.values()))
    same_slos = all(run.slos == comparison.runs[0].slos for run in comparison.runs)
    # More than two labels would run into each other, and the colours tell the lines apart.
    marks = [
        Mark(run.first_failing_level, f"{name} fails" if comparison.is_pair else "", style_of(place).colour)
        for place, (name, run) in enumerate(zip(folds, comparison.runs, strict=True))
    ]
    levels = {name: by_level(state) for name, state in folds.items()}
    return level_charts(levels, baseline.rules.slos if same_slos else [], marks, AXES[baseline.asked.axis].label)


def _tiles(comparison: Comparison) -> list[Tile]:
    runs = comparison.runs
    if not comparison.axis:
        return [("verdict", " → ".join(run.verdict for run in runs))] if comparison.is_pair else []
    axis = AXES[comparison.axis]

    def shown(level: float | None) -> str:
        return axis.number(level) if level else "none"

    if not comparison.is_pair:
        return [(run.name, shown(run.highest_passing_level)) for run in comparison.in_order[:_MOST_TILES]]
    return [
        ("last passing level", " → ".join(shown(run.highest_passing_level) for run in runs)),
        ("first failing level", " → ".join(shown(run.first_failing_level) for run in runs)),
    ]
