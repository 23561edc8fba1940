"""A sweep as JUnit XML, CSV, Markdown and a notice."""

import msgspec

from loadgen.model.format import Json
from loadgen.model.sweep import TO_DO, Cell, SweepSummary
from loadgen.report import notify
from loadgen.report.cells import result_text
from loadgen.report.exports import junit, markdown, spreadsheet
from loadgen.report.facts import Fact
from loadgen.report.sweep import words
from loadgen.report.sweep.tables import cells_table, ranked, sweep_facts
from loadgen.verdict.sweep.cells import cell_verdict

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
    verdict = junit.Case("verdict", summary.verdict, 0.0, summary.message, details)
    return junit.as_suite(summary.command, summary.duration_s, [verdict, *map(_case, summary.cells)])


def _case(cell: Cell) -> junit.Case:
    """A cell that found its limit has passed."""
    name = words.label(cell.settings)
    if cell.status in TO_DO:
        return junit.Case(name, "skipped", cell.duration_s, words.STATUS[cell.status], cell.message)
    details = "\n".join(filter(None, (cell.error, cell.hint, cell.run)))
    return junit.Case(name, cell_verdict(cell), cell.duration_s, cell.message, details)


def as_csv(summary: SweepSummary) -> str:
    rows = [_row(cell) for contest in ranked(summary) for cell in contest]
    header = list(dict.fromkeys(name for row in rows for name in row))
    return spreadsheet.written(header, rows)


def _row(cell: Cell) -> dict[str, object]:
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
        f"## {result_text(summary.verdict)}: {markdown.escaped(summary.message)}",
        markdown.as_list(facts),
        markdown.as_table(table._replace(header=list(map(markdown.escaped, table.header)))),
    ]
    if summary.next_command:
        parts += ["### Next", markdown.fenced(summary.next_command, "sh")]
    return "\n\n".join(parts) + "\n"


def end_notice(summary: SweepSummary) -> Json:
    opening = f"loadgen {summary.command} of {summary.url}, {summary.verdict}: {summary.message}"
    facts = [f"{label}: {text}" if label else text for label, text in sweep_facts(summary, _FACT_WIDTH)]
    content = notify.for_chats([opening, *facts[:_NOTICE_FACTS], f"Run: {summary.run_dir}"])
    content |= {key: msgspec.to_builtins(getattr(summary, key)) for key in _NOTICE_KEYS}
    cells = [{key: getattr(cell, key) for key in _NOTICE_CELL_KEYS} for cell in summary.cells]
    return content | {"event": "end", "failure": None, "cells": cells}
