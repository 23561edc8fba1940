"""A comparison's closing screen."""

from rich.console import Console

from loadgen.model.comparison import Comparison
from loadgen.report.compared.facts import comparison_facts
from loadgen.report.compared.tables import comparison_table
from loadgen.report.facts import Fact
from loadgen.report.terminal import print_facts, print_table, print_verdict
from loadgen.text import one_line, printable


def print_comparison(console: Console, comparison: Comparison) -> None:
    print_table(console, comparison_table(comparison))
    console.print()
    print_verdict(console, comparison)
    console.print()
    shown = comparison_facts(comparison) + [Fact("Note", one_line(text)) for text in comparison.warnings]
    if comparison.report:
        shown.append(Fact("Report", printable(comparison.report)))
    print_facts(console, shown)
