"""A sweep's report.html. This module is imported only when the page is drawn."""

from pathlib import Path
from typing import NamedTuple

from loadgen.model.sweep import Cell, StoredSweep, SweepSummary
from loadgen.report.html import render
from loadgen.report.stories.story import Tile
from loadgen.report.sweep import words
from loadgen.report.sweep.frontier import frontier_charts
from loadgen.report.sweep.summary import command_line
from loadgen.report.sweep.tables import cells_table, ranked, sweep_facts
from loadgen.store.folder import REPORT, cell_name
from loadgen.verdict.sweep.cells import cell_verdict

_FACT_WIDTH = 1000


class _Row(NamedTuple):
    cell: Cell
    texts: list[str]
    classes: str
    link: str | None


def sweep_page(folder: Path, stored: StoredSweep, summary: SweepSummary) -> str:
    table = cells_table(summary)
    texts = iter(table.rows)
    groups = [[_row(folder, cell, next(texts)) for cell in contest] for contest in ranked(summary)]
    return render(
        "sweep.html",
        {"frontier": frontier_charts(summary)},
        result=summary,
        reproduced=False,
        facts=sweep_facts(summary, _FACT_WIDTH),
        tiles=_tiles(summary),
        tables=[],
        ranking=table,
        groups=groups,
        command=command_line(stored),
    )


def _row(folder: Path, cell: Cell, texts: list[str]) -> _Row:
    page = f"{cell_name(cell.same_as or cell.id)}/{REPORT}"
    classes = "bad" if cell_verdict(cell) == "failed" else "best" if cell.rank == 1 else ""
    return _Row(cell, texts, classes, page if (folder / page).is_file() else None)


def _tiles(summary: SweepSummary) -> list[Tile]:
    cells = summary.cells
    passing = sum(bool(cell.highest_passing_level) for cell in cells)
    tiles = [
        ("cells with a passing level", f"{passing} of {len(cells)}"),
        ("requests", f"{sum(cell.requests for cell in cells):,}"),
    ]
    if summary.pick:
        tiles.insert(0, ("the configuration to pick", words.label(summary.pick.settings)))
    return tiles
