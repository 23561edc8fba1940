"""The closing screen."""

from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from loadgen.model import Json
from loadgen.report import tables
from loadgen.text import one_line, printable

_STYLES = {"passed": "green", "failed": "red"}
_LOG_LINES = 4


def console_for(out: TextIO) -> Console:
    # In a log, a wrapped line is harder to search than a long one.
    return Console(file=out, highlight=False, markup=False, emoji=False, width=None if out.isatty() else 2000)


def print_verdict(console: Console, result: Json) -> None:
    verdict = "REPRODUCED" if result.get("finding") else result["verdict"].upper()
    style = _STYLES.get(result["verdict"], "yellow")
    console.print(Text.assemble((verdict, f"bold {style}"), "  ", (one_line(result["message"], 900), "bold")))


def _print_facts(console: Console, facts: list[tuple[str, str]]) -> None:
    for label, text in facts:
        lines = Text(text).wrap(console, max(20, console.width - 15), overflow="fold")
        for place, line in enumerate(lines):
            line.rstrip()
            console.print(Text.assemble((f"  {label if not place else '':<13}", "dim"), line), soft_wrap=True)


def print_table(console: Console, table: tables.Table) -> None:
    if table.rows:
        grid = Table(box=None, pad_edge=False, padding=(0, 1))
        for name in table.header:
            grid.add_column(
                name, justify="left" if name in ("kind", "result", "not ok", "phase", "name", "looks for") else "right"
            )
        for row in table.rows:
            grid.add_row(*map(Text, row))
        for line in console.render_lines(grid, pad=False):
            text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
            text.rstrip()
            console.print(text, soft_wrap=True)


def print_summary(console: Console, summary: Json, warnings: list[str]) -> None:
    console.print()
    print_verdict(console, summary)
    console.print()
    facts, failure = tables.facts(summary, width=300), summary["failure"] or {}
    if failure.get("server_after") == "down" or failure.get("server_exit"):
        tail = [one_line(line, 160) for line in failure["log_tail"] if line.strip()][-_LOG_LINES:]
        said = [("Server log" if not place else "", line) for place, line in enumerate(tail)]
        if one_line(failure["server_said"] or "", 160) in ("", *tail):
            facts = [fact for fact in facts if fact[0] != "Server log"]
        facts[1:1] = said if not any(label == "Server log" for label, _ in facts) else []
    _print_facts(console, facts + [("Note", one_line(text, 300)) for text in warnings[:6]])
    # These are for copying, so they are never wrapped.
    for label, text in (("Report", summary.get("report") or summary["run_dir"]), ("Next", summary["next_command"])):
        if text:
            console.print(Text.assemble((f"  {label:<13}", "dim"), printable(text)), soft_wrap=True)


def print_comparison(console: Console, comparison: Json) -> None:
    print_table(console, tables.comparison_table(comparison))
    console.print()
    print_verdict(console, comparison)
    console.print()
    notes = [("Note", one_line(text)) for text in comparison["warnings"]]
    report = [("Report", printable(comparison["report"]))] if comparison.get("report") else []
    _print_facts(console, tables.comparison_facts(comparison) + notes + report)
