"""Builds the documents of a sweep and of each of its cells, and writes the sweep's files."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from loadgen.commands.ramp.view import RampReport
from loadgen.commands.sweep.charts import frontier_section
from loadgen.commands.sweep.summary import (
    STATUS,
    axis_of,
    cell_from_ramp,
    cell_label,
    command_line,
    level_text,
    value_text,
)
from loadgen.commands.sweep.verdict import cell_verdict, contests, has_rivals
from loadgen.errors import UsageError
from loadgen.model.format import Json
from loadgen.model.summary import Summary
from loadgen.model.sweep import MEASURED, TO_DO, Cell, Grid, StoredSweep, SweepSummary, cells_of, configuring, loading
from loadgen.report.cells import number, slo_name, slo_value
from loadgen.report.command import table_section
from loadgen.report.document import Badge, Detail, Document, Fact, JunitCase, Sheet, Tile, badge_for, with_text
from loadgen.report.files import write_files, write_result
from loadgen.report.tables import RowStyle, Table
from loadgen.store.folder import CELLS, REPORT, SUMMARY, SWEEP, cell_name
from loadgen.store.state import RunState
from loadgen.store.sweep import read_sweep
from loadgen.text import one_line

_TABLE_CAPTION = (
    "Each row is a cell: one combination of the --grid values, tested with its own ramp. "
    "The figures are those of its highest passing level. Cells that cannot be told apart share a rank. "
    "A cell passes if any of its levels does, because the sweep is looking for the level that fails."
)
_CAUSE_WIDTH = 40
_MOST_PROBLEMS = 8  # the page links to every cell
_NOTICE_KEYS = ("command", "verdict", "message", "run_dir", "pick", "laws")
_NOTICE_CELL_KEYS = ("id", "settings", "verdict", "status", "rank", "highest_passing_level", "first_failing_level")
_CSV_CELL_KEYS = ("rank", "verdict", "status", "highest_passing_level", "first_failing_level")
_CSV_CAPACITY_KEYS = ("requests_per_s", "output_tokens_per_s", "input_tokens", "output_tokens", "breaks_next")


class CellReport(RampReport):
    """Shows a ramp that is a cell of a sweep. Its page has the colour that the cell has in the sweep."""

    def badge(self, summary: Summary) -> Badge:
        return _cell_badge(cell_from_ramp(0, {}, summary, command_varies=False))

    def facts(self, state: RunState, summary: Summary) -> Iterable[Fact]:
        text = f"This ramp is {_name_in_sweep(state.folder)}."
        if summary.verdict == "failed" and self.badge(summary).colour == "passed":
            text += " A sweep looks for limits, so a failure above a passing level does not fail it."
        yield Fact("Sweep", text, link=f"../../{REPORT}")
        yield from super().facts(state, summary)


def is_cell(folder: Path) -> bool:
    cells = folder.resolve().parent
    return cells.name == CELLS and (cells.parent / SWEEP).is_file()


def _name_in_sweep(folder: Path) -> str:
    with suppress(UsageError):  # sweep.json is missing or damaged
        for cell_id, values in enumerate(cells_of(read_sweep(folder.resolve().parent.parent).grid), 1):
            if cell_name(cell_id) == f"{CELLS}/{folder.resolve().name}":
                return f"cell {cell_id} of a sweep, with {cell_label(values)}"
    return "one cell of a sweep"


def _cell_badge(cell: Cell) -> Badge:
    if cell.status == "limit":
        return Badge("limit found", cell_verdict(cell))
    if cell.status == "erratic":
        return Badge("no steady limit", "inconclusive")
    return badge_for(cell_verdict(cell))


def write_sweep_reports(stored: StoredSweep, summary: SweepSummary, junit: str | None = None) -> None:
    write_files(Path(summary.run_dir, SUMMARY), summary, partial(sweep_document, summary, stored), junit)


def write_summary(folder: Path, summary: SweepSummary) -> None:
    write_result(folder / SUMMARY, summary)


def sweep_document(summary: SweepSummary, stored: StoredSweep | None = None) -> Document:
    """`stored` gives the command that runs the sweep again, which only the page shows."""
    ranked = [cell for group in contests(summary.cells, summary.grid) for cell in group]
    rows = [_csv_row(cell) for cell in ranked]
    return Document(
        command=summary.command,
        verdict=summary.verdict,
        badge=badge_for(summary.verdict),
        headline=summary.message,
        url=summary.url,
        started=summary.started,
        duration_s=summary.duration_s,
        tiles=_tiles(summary),
        facts=[fact._replace(in_notice=True) for fact in with_text(list(_facts(summary)))],
        notes=summary.warnings,
        sections=[
            partial(frontier_section, summary),
            table_section(cells_table(summary), Detail.CLOSING_SCREEN, _TABLE_CAPTION),
        ],
        repeat_command=Fact("Run again", command_line(stored), "command") if stored else None,
        next_command=summary.next_command,
        folder=summary.run_dir,
        page=summary.report,
        cases=list(map(_junit_case, summary.cells)),
        sheet=Sheet(list(dict.fromkeys(name for row in rows for name in row)), rows),
        notice_keys=_notice_keys(summary),
    )


def _tiles(summary: SweepSummary) -> list[Tile]:
    cells = summary.cells
    passing = sum(bool(cell.highest_passing_level) for cell in cells)
    best = [Tile("best configuration", cell_label(summary.pick.settings))] if summary.pick else []
    return [
        *best,
        Tile("cells with a passing level", f"{passing} of {len(cells)}"),
        Tile("requests", f"{sum(cell.requests for cell in cells):,}"),
    ]


def _facts(summary: SweepSummary) -> Iterator[Fact]:
    for law in summary.laws:
        agreement = (
            f"{len(law.cells)} cells agree: none failed below {number(law.fails)} or passed above {number(law.passes)}."
        )
        in_headline = law.message in summary.message
        yield Fact("Evidence", agreement) if in_headline else Fact("Limit", f"{law.message} {agreement}")
    problems = list(filter(_has_problem, summary.cells))
    for cell in problems[:_MOST_PROBLEMS]:
        # A problem that other cells share is their configuration's, whatever the workload.
        is_shared = any(other.same_as == cell.id for other in summary.cells)
        where = (is_shared and cell_label(cell.part(configuring(summary.grid)))) or cell_label(cell.settings)
        yield Fact(f"Cell {cell.id}", f"{where}: {cell.message} {cell.hint}", link=_link(cell, summary))
        yield Fact("", cell.error or "", "quoted")
    if len(problems) > _MOST_PROBLEMS:
        yield Fact("", f"and {len(problems) - _MOST_PROBLEMS} more cells, in summary.json")
    if summary.doubt:
        yield Fact("To do", summary.doubt.hint)


def _has_problem(cell: Cell) -> bool:
    cut_short = cell.status == "at_least" and cell.verdict != "passed"
    return cut_short or not (cell.status in MEASURED or cell.status in TO_DO or cell.same_as)


def _link(cell: Cell, summary: SweepSummary) -> str:
    page = f"{cell_name(cell.same_as or cell.id)}/{REPORT}"
    return page if Path(summary.run_dir, page).is_file() else ""


def cells_table(summary: SweepSummary) -> Table:
    """Return a row for each cell. The cells of one workload form a group, with the best first."""
    grid = summary.grid
    dimensions = [*loading(grid), *configuring(grid)] if has_rivals(grid) else grid
    slos = {
        slo.slo: one_line(slo_name(slo))
        for cell in summary.cells
        for slo in (cell.capacity.slos if cell.capacity else ())
        if slo.statistic
    }
    always_shown = [*(one_line(dimension.name) for dimension in dimensions), "rank", "passes at", "fails at"]
    header = [*always_shown, "requests/s", "tokens/s", *slos.values(), "limited by"]
    requests_column, tokens_column, *slo_columns = range(len(always_shown), len(header) - 1)
    groups = contests(summary.cells, grid)
    title = f"Ranked by {axis_of(summary).label}"
    return Table(
        f"{title}, at each workload" if len(groups) > 1 else title,
        header,
        rows=[_row(cell, summary, dimensions, list(slos)) for group in groups for cell in group],
        styles=[_row_style(cell, summary, cell is group[0]) for group in groups for cell in group],
        figures=range(len(dimensions), len(header) - 1),
        optional=[requests_column, *reversed(slo_columns), tokens_column],
    )


def _row(cell: Cell, summary: SweepSummary, dimensions: Grid, slos: list[str]) -> list[str]:
    axis = axis_of(summary)
    capacity = cell.capacity
    measured = {slo.slo: slo_value(slo) for slo in capacity.slos} if capacity else {}
    failing = cell.first_failing_level if cell.status != "not_started" else None
    return [
        *map(value_text, cell.part(dimensions).values()),
        str(cell.rank or "-"),
        level_text(cell, axis),
        axis.number(failing) if failing else "-",
        number(capacity.requests_per_s if capacity else None),
        number(capacity.output_tokens_per_s if capacity else None),
        *(measured.get(slo, "-") for slo in slos),
        _limited_by(cell, summary),
    ]


def _row_style(cell: Cell, summary: SweepSummary, starts_group: bool) -> RowStyle:
    style = RowStyle("", starts_group, _link(cell, summary), f"cell {cell.same_as or cell.id}")
    match _cell_badge(cell).colour:
        case "failed":
            return style._replace(emphasis="bad")
        case "passed":
            return style._replace(emphasis="best" if cell.rank == 1 else "")
        case _:
            return style._replace(emphasis="warn")


def _limited_by(cell: Cell, summary: SweepSummary) -> str:
    capacity = cell.capacity
    if cell.status == "at_least":
        return "end of range" if cell.verdict == "passed" else STATUS["unclear"]
    if cell.status != "limit" or not capacity:
        return STATUS[cell.status]
    cause = "a crash" if cell.family == "crash" else one_line(capacity.breaks_next or "", _CAUSE_WIDTH)
    if capacity.band:
        low, high = map(axis_of(summary).number, capacity.band)
        return f"{cause} (uncertain from {low} to {high})"
    return cause


def _junit_case(cell: Cell) -> JunitCase:
    name = cell_label(cell.settings)
    if cell.status in TO_DO:
        return JunitCase(name, "skipped", cell.duration_s, STATUS[cell.status], cell.message)
    details = "\n".join(filter(None, (cell.error, cell.hint, cell.run)))
    return JunitCase(name, cell_verdict(cell), cell.duration_s, cell.message, details)


def _csv_row(cell: Cell) -> dict[str, object]:
    row: dict[str, object] = {"id": cell.id}
    # Without the prefix, a grid's name could be that of another column, or start like a formula.
    row |= {f"grid.{name}": value for name, value in cell.settings.items()}
    row |= {name: getattr(cell, name) for name in _CSV_CELL_KEYS}
    row |= {name: getattr(cell.capacity, name, None) for name in _CSV_CAPACITY_KEYS}
    if cell.capacity:
        row |= {f"slo.{result.slo}": result.value for result in cell.capacity.slos}
    return row | {"message": cell.message, "error": cell.error, "run": cell.run}


def _notice_keys(summary: SweepSummary) -> Json:
    cells = [{key: getattr(cell, key) for key in _NOTICE_CELL_KEYS} for cell in summary.cells]
    keys = {key: msgspec.to_builtins(getattr(summary, key)) for key in _NOTICE_KEYS}
    return keys | {"failure": None, "cells": cells}
