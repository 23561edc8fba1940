"""A comparison's closing screen."""

from rich.console import Console
from rich.text import Text

from loadgen.commands.compare.view import comparison_facts, level_tables, ranking_table
from loadgen.model.comparison import Comparison
from loadgen.report.facts import Fact
from loadgen.report.terminal import print_facts, print_table, print_verdict
from loadgen.text import one_line, printable


def print_comparison(console: Console, comparison: Comparison) -> None:
    _print_tables(console, comparison)
    print_verdict(console, comparison)
    console.print()
    shown = comparison_facts(comparison) + [Fact("Note", one_line(text)) for text in comparison.warnings]
    if comparison.report:
        shown.append(Fact("Report", printable(comparison.report)))
    print_facts(console, shown)


def _print_tables(console: Console, comparison: Comparison) -> None:
    """Among many runs, only those that are worse get their levels. The page has them all."""
    pairs = zip(comparison.runs[1:], level_tables(comparison), strict=True)
    levels = [table for run, table in pairs if comparison.is_pair or run.regressions]
    tables = [table for table in (ranking_table(comparison), *levels) if table.rows]
    for table in tables:
        if len(tables) > 1 or comparison.axis:
            console.print(Text(one_line(table.title), "dim"))
        print_table(console, table)
        console.print()
