"""The closing screen."""

from collections.abc import Collection
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from loadgen.model.comparison import Comparison
from loadgen.model.failure import Failure
from loadgen.model.summary import Summary
from loadgen.model.sweep import SweepSummary
from loadgen.report import tables
from loadgen.report.command import CommandReport
from loadgen.report.facts import Fact, coverage_facts, facts, under_one_label
from loadgen.report.hunt import FindingEntry, entries, failure_is_listed
from loadgen.text import one_line, printable

_STYLES = {"passed": "green", "failed": "red"}
_LEFT_ALIGNED = ("kind", "result", "not ok", "phase", "name", "looks for")
_UNWRAPPED = 2000  # in a log, a wrapped line is harder to search than a long one
_LABEL = 13
_INDENT = 2 + _LABEL
_NARROWEST = 20
# The screen should fit a terminal. The page has everything.
_HEADLINE_WIDTH = 900
_FACT_WIDTH = 300
_LOG = "Server log"
_LOG_LINES = 4
_LOG_WIDTH = 160
_MOST_NOTES = 6
_MOST_STRAYS = 3
_WHY_WIDTH = 100


def console_for(out: TextIO) -> Console:
    return Console(file=out, highlight=False, markup=False, emoji=False, width=None if out.isatty() else _UNWRAPPED)


def print_verdict(console: Console, result: Summary | Comparison | SweepSummary) -> None:
    verdict = result.verdict.upper()
    if isinstance(result, Summary) and result.finding:
        verdict = "REPRODUCED" if result.has_reproducer else "UNCONFIRMED"
    style = _STYLES.get(result.verdict, "yellow")
    console.print(Text.assemble((verdict, f"bold {style}"), "  ", (one_line(result.message, _HEADLINE_WIDTH), "bold")))


def print_table(console: Console, table: tables.Table) -> None:
    if not table.rows:
        return
    grid = Table(box=None, pad_edge=False, padding=(0, 1))
    for name in table.header:
        grid.add_column(name, justify="left" if name in _LEFT_ALIGNED else "right")
    for row in table.rows:
        grid.add_row(*map(Text, row))
    for line in console.render_lines(grid, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text, soft_wrap=True)


def print_report(console: Console, summary: Summary, command_report: CommandReport) -> None:
    """For a stored run, whose trials were not seen as they came."""
    if command_report.measures:
        print_table(console, tables.trials_table(summary, command_report))
    if len(summary.kinds) > 1:
        console.print()
        print_table(console, tables.kinds_table(summary))
    print_summary(console, summary, command_report)


def print_summary(
    console: Console, summary: Summary, command_report: CommandReport, already_noted: Collection[str] = ()
) -> None:
    console.print()
    print_verdict(console, summary)
    console.print()
    _print_catch(console, entries(summary))
    print_facts(console, coverage_facts(summary, _WHY_WIDTH))
    shown = facts(summary, command_report, _FACT_WIDTH)
    if summary.failure and not failure_is_listed(summary):
        shown = _with_log(shown, summary.failure)
    notes = [Fact("Note", one_line(text, _FACT_WIDTH)) for text in summary.warnings if text not in already_noted]
    print_facts(console, shown + notes[:_MOST_NOTES])
    # These are for copying, so they are never wrapped.
    print_line(console, "Report", Text(printable(summary.report or summary.run_dir)))
    if summary.next_command:
        print_line(console, "Next", Text(printable(summary.next_command)))


def _print_catch(console: Console, catch: list[FindingEntry]) -> None:
    strays = [entry for entry in catch if entry.sort == "unconfirmed" and entry.weight != "fails"]
    left_out = strays[_MOST_STRAYS:]
    known = [entry for entry in catch if entry.sort == "known"]
    for entry in catch:
        if entry.sort != "known" and entry not in left_out:
            label = f"Finding {entry.id}" if entry.sort == "finding" else "Unconfirmed"
            print_facts(console, [Fact(label, entry.title)], "bold" if entry.weight == "fails" else "")
            print_facts(console, [Fact("", one_line(detail, _FACT_WIDTH)) for detail in entry.details])
    if left_out:
        print_facts(console, [Fact("Unconfirmed", f"and {len(left_out):,} more that showed once, in the report")])
    print_facts(console, [Fact(f"Known {entry.id}", f"{entry.details[0]}: {entry.title}") for entry in known])
    if catch:
        console.print()


def _with_log(shown: list[Fact], failure: Failure) -> list[Fact]:
    """A dead server's last lines replace its fatal line, unless that came before them."""
    if failure.server_after != "down" and not failure.server_exit:
        return shown
    tail = [one_line(line, _LOG_WIDTH) for line in failure.log_tail if line.strip()][-_LOG_LINES:]
    others = [fact for fact in shown if fact.label != _LOG]
    fatal_shown = len(others) < len(shown)
    if fatal_shown and one_line(str(failure.server_said), _LOG_WIDTH) not in tail:
        return shown
    after_error = 1 + [fact.label for fact in others].index("Error")
    return [*others[:after_error], *under_one_label(_LOG, tail), *others[after_error:]]


def print_facts(console: Console, shown: list[Fact], style: str = "") -> None:
    for label, text in shown:
        for line in Text.assemble((text, style)).wrap(
            console, max(_NARROWEST, console.width - _INDENT), overflow="fold"
        ):
            line.rstrip()
            print_line(console, label, line)
            label = ""


def print_line(console: Console, label: str, text: Text) -> None:
    console.print(Text.assemble((f"  {label:<{_LABEL}}", "dim"), text), soft_wrap=True)
