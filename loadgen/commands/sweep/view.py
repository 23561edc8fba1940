"""A sweep's one table, and the facts beside it, as plain text."""

from pathlib import Path

import msgspec

from loadgen.commands.sweep.summary import STATUS, axis_of, cell_label, law_evidence, level_text, value_text
from loadgen.commands.sweep.verdict import cell_verdict, contests, has_rivals
from loadgen.model.format import Json
from loadgen.model.summary import SloResult
from loadgen.model.sweep import MEASURED, TO_DO, Cell, Grid, StoredSweep, SweepSummary, configuring, loading
from loadgen.report import notify
from loadgen.report.cells import ENOUGH, milliseconds, number, result_text
from loadgen.report.exports import JunitCase, as_list, as_suite, as_table, escaped, fenced, written
from loadgen.report.facts import Fact
from loadgen.report.files import not_drawn, not_written
from loadgen.report.tables import Table
from loadgen.store.folder import REPORT, SUMMARY, write_atomically, write_json
from loadgen.text import one_line

# A sweep's one table, and the facts beside it, as plain text.


LEVEL_COLUMNS = ("rank", "passes", "fails")
_CAUSE_WIDTH = 40
_MOST_TROUBLES = 8  # the page links to every cell


def ranked(summary: SweepSummary) -> list[list[Cell]]:
    return contests(summary.cells, summary.grid)


def cells_table(summary: SweepSummary) -> Table:
    """Its rows are in the order of `ranked`."""
    slos = _slos(summary)
    columns = _named_columns(summary)
    header = [*(one_line(dimension.name) for dimension in columns), *LEVEL_COLUMNS]
    header += ["requests/s", "tokens/s", *(_slo_name(slo) for slo in slos.values()), "limited by"]
    rows = [_row(cell, summary, list(slos)) for contest in ranked(summary) for cell in contest]
    title = f"Ranked by {axis_of(summary).label}"
    return Table(f"{title}, at each workload" if len(ranked(summary)) > 1 else title, header, rows)


def _named_columns(summary: SweepSummary) -> Grid:
    return [*loading(summary.grid), *configuring(summary.grid)] if has_rivals(summary.grid) else summary.grid


def sweep_facts(summary: SweepSummary, width: int) -> list[Fact]:
    found = []
    for law in summary.laws:
        if law.message not in summary.message:
            found += [Fact("Law", law.message), Fact("", law_evidence(law))]
        else:
            found.append(Fact("Evidence", law_evidence(law)))
    troubled = [cell for cell in summary.cells if _is_troubled(cell)]
    for cell in troubled[:_MOST_TROUBLES]:
        found += _trouble(cell, summary)
    if len(troubled) > _MOST_TROUBLES:
        found.append(Fact("", f"and {len(troubled) - _MOST_TROUBLES} more cells, in summary.json"))
    if summary.doubt:
        found.append(Fact("To do", summary.doubt.hint))
    return [Fact(label, one_line(text, width)) for label, text in found if text]


def _is_troubled(cell: Cell) -> bool:
    cut_short = cell.status == "at_least" and cell.verdict != "passed"
    return cut_short or not (cell.status in MEASURED or cell.status in TO_DO or cell.same_as)


def _trouble(cell: Cell, summary: SweepSummary) -> list[Fact]:
    has_followers = any(other.same_as == cell.id for other in summary.cells)
    where = has_followers and cell_label(cell.part(configuring(summary.grid)))
    return [
        Fact(f"Cell {cell.id}", f"{where or cell_label(cell.settings)}: {cell.message} {cell.hint}"),
        Fact("", cell.error or ""),
    ]


def _slos(summary: SweepSummary) -> dict[str, SloResult]:
    return {slo.slo: slo for cell in summary.cells if cell.capacity for slo in cell.capacity.slos if slo.statistic}


def _slo_name(slo: SloResult) -> str:
    return one_line(f"{slo.metric.removesuffix('_ms')}.{slo.statistic}")


def _row(cell: Cell, summary: SweepSummary, slos: list[str]) -> list[str]:
    axis = axis_of(summary)
    capacity = cell.capacity
    results = {slo.slo: slo for slo in capacity.slos} if capacity else {}
    failing = cell.first_failing_level if cell.status != "not_started" else None
    return [
        *map(value_text, cell.part(_named_columns(summary)).values()),
        str(cell.rank or "-"),
        level_text(cell, axis),
        axis.number(failing) if failing else "-",
        number(capacity.requests_per_s if capacity else None),
        number(capacity.output_tokens_per_s if capacity else None),
        *(_slo_text(results.get(slo)) for slo in slos),
        _limited_by(cell, summary),
    ]


def _slo_text(result: SloResult | None) -> str:
    if not result:
        return "-"
    few = 0 < result.samples < ENOUGH.get(result.statistic or "", 0)
    return milliseconds(result.value) + ("*" if few else "")


def _limited_by(cell: Cell, summary: SweepSummary) -> str:
    capacity = cell.capacity
    if cell.status == "at_least":
        return "the range" if cell.verdict == "passed" else STATUS["unclear"]
    if cell.status != "limit" or not capacity:
        return STATUS[cell.status]
    cause = "a crash" if cell.family == "crash" else one_line(capacity.breaks_next or "", _CAUSE_WIDTH)
    if capacity.band:
        low, high = map(axis_of(summary).number, capacity.band)
        return f"{cause} (noisy: {low}..{high})"
    return cause


# A sweep as JUnit XML, CSV, Markdown and a notice.


_FACT_WIDTH = 1000
_NOTICE_FACTS = 6
_NOTICE_KEYS = ("command", "verdict", "message", "run_dir", "pick", "laws")
_NOTICE_CELL_KEYS = ("id", "settings", "verdict", "status", "rank", "highest_passing_level", "first_failing_level")
_CELL_KEYS = ("rank", "verdict", "status", "highest_passing_level", "first_failing_level")
_CAPACITY_KEYS = ("requests_per_s", "output_tokens_per_s", "input_tokens", "output_tokens", "breaks_next")


def as_junit(summary: SweepSummary) -> bytes:
    details = "\n".join(
        f"{label}: {text}" if label else f"  {text}" for label, text in sweep_facts(summary, _FACT_WIDTH)
    )
    verdict = JunitCase("verdict", summary.verdict, 0.0, summary.message, details)
    return as_suite(summary.command, summary.duration_s, [verdict, *map(_case, summary.cells)])


def _case(cell: Cell) -> JunitCase:
    """A cell that found its limit has passed."""
    name = cell_label(cell.settings)
    if cell.status in TO_DO:
        return JunitCase(name, "skipped", cell.duration_s, STATUS[cell.status], cell.message)
    details = "\n".join(filter(None, (cell.error, cell.hint, cell.run)))
    return JunitCase(name, cell_verdict(cell), cell.duration_s, cell.message, details)


def as_csv(summary: SweepSummary) -> str:
    rows = [_csv_row(cell) for contest in ranked(summary) for cell in contest]
    header = list(dict.fromkeys(name for row in rows for name in row))
    return written(header, rows)


def _csv_row(cell: Cell) -> dict[str, object]:
    """A grid's names have a prefix, since they may be those of other columns, or start like a formula."""
    row: dict[str, object] = {"id": cell.id}
    row |= {f"grid.{name}": value for name, value in cell.settings.items()}
    row |= {name: getattr(cell, name) for name in _CELL_KEYS}
    row |= {name: getattr(cell.capacity, name, None) for name in _CAPACITY_KEYS}
    if cell.capacity:
        row |= {f"slo.{result.slo}": result.value for result in cell.capacity.slos}
    return row | {"message": cell.message, "error": cell.error, "run": cell.run}


def as_markdown(summary: SweepSummary) -> str:
    facts = [Fact("Target", summary.url), *sweep_facts(summary, _FACT_WIDTH)]
    facts += [Fact("Note", text) for text in summary.warnings]
    table = cells_table(summary)
    parts = [
        f"## {result_text(summary.verdict)}: {escaped(summary.message)}",
        as_list(facts),
        as_table(table._replace(header=list(map(escaped, table.header)))),
    ]
    if summary.next_command:
        parts += ["### Next", fenced(summary.next_command, "sh")]
    return "\n\n".join(parts) + "\n"


def end_notice(summary: SweepSummary) -> Json:
    opening = f"loadgen {summary.command} of {summary.url}, {summary.verdict}: {summary.message}"
    facts = [f"{label}: {text}" if label else text for label, text in sweep_facts(summary, _FACT_WIDTH)]
    content = notify.for_chats([opening, *facts[:_NOTICE_FACTS], f"Run: {summary.run_dir}"])
    content |= {key: msgspec.to_builtins(getattr(summary, key)) for key in _NOTICE_KEYS}
    cells = [{key: getattr(cell, key) for key in _NOTICE_CELL_KEYS} for cell in summary.cells]
    return content | {"event": "end", "failure": None, "cells": cells}


# The files that are derived from a sweep. Failing to write one never changes the verdict.


def write_sweep_reports(
    folder: Path, stored: StoredSweep, summary: SweepSummary, junit: str | None = None
) -> SweepSummary:
    write_summary(folder, summary)  # first, since a disk that is nearly full may hold nothing more
    try:
        from loadgen.commands.sweep.page import sweep_page

        write_atomically(folder / REPORT, sweep_page(folder, stored, summary))
        summary.report = str(folder / REPORT)
    except Exception as error:
        summary.warnings.append(not_drawn(REPORT, error))
    if junit:
        _write_junit(Path(junit).expanduser(), summary)
    write_summary(folder, summary)
    return summary


def write_summary(folder: Path, summary: SweepSummary) -> None:
    try:
        write_json(folder / SUMMARY, summary)
    except OSError as error:
        text = not_written(SUMMARY, error)
        if text not in summary.warnings:
            summary.warnings.append(text)


def _write_junit(path: Path, summary: SweepSummary) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(as_junit(summary))
    except OSError as error:
        summary.warnings.append(not_written(f"--junit {path}", error))
