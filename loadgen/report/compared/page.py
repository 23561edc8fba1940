"""A comparison's report.html. This module is imported only when a page is drawn."""

from loadgen.model.axis import AXES
from loadgen.model.comparison import Comparison
from loadgen.report.charts.levels import Mark, level_charts
from loadgen.report.charts.timelines import timeline_charts
from loadgen.report.compared.facts import comparison_facts
from loadgen.report.compared.tables import comparison_table
from loadgen.report.comparison import Contender
from loadgen.report.html import render
from loadgen.verdict.levels import by_level


def comparison_page(before: Contender, after: Contender, comparison: Comparison) -> str:
    old = comparison.before
    new = comparison.after
    tiles = [("verdict", f"{old.verdict} → {new.verdict}")]
    if before.story.by_level or after.story.by_level:
        marks = [
            Mark(old.first_failing_concurrency, "before fails", "@one"),
            Mark(new.first_failing_concurrency, "after fails", "@two"),
        ]
        axis = AXES[before.fold.asked.axis].label
        sections = {
            "levels": level_charts({"before": by_level(before.fold), "after": by_level(after.fold)}, [], marks, axis)
        }
        tiles.append(("first failing level", " → ".join(str(mark.load or "none") for mark in marks)))
    else:
        sections = {"time": timeline_charts({"before": before.fold, "after": after.fold}, None)}
    return render(
        "page.html",
        sections,
        result=comparison,
        reproduced=False,
        facts=comparison_facts(comparison),
        tiles=tiles,
        tables=[comparison_table(comparison)],
    )
