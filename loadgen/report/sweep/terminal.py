"""A sweep's closing screen."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from loadgen.model.sweep import SweepSummary
from loadgen.report import terminal
from loadgen.report.cells import FEW_SAMPLES
from loadgen.report.facts import Fact
from loadgen.report.sweep.tables import LIMITED_BY, cells_table, named_columns, ranked, sweep_facts
from loadgen.text import one_line, printable
from loadgen.verdict.sweep.cells import cell_verdict

_FACT_WIDTH = 400
_STYLES = {"failed": "red", "inconclusive": "yellow"}


def print_sweep(console: Console, summary: SweepSummary) -> None:
    _print_cells(console, summary)
    console.print()
    terminal.print_verdict(console, summary)
    console.print()
    notes = [Fact("Note", one_line(text, _FACT_WIDTH)) for text in summary.warnings]
    terminal.print_facts(console, sweep_facts(summary, _FACT_WIDTH) + notes)
    terminal.print_line(console, "Report", Text(printable(summary.report or summary.run_dir)))
    if summary.next_command:
        terminal.print_line(console, "Next", Text(printable(summary.next_command)))


def _print_cells(console: Console, summary: SweepSummary) -> None:
    table = cells_table(summary)
    grid = Table(box=None, pad_edge=False, padding=(0, 1))
    for place, name in enumerate(table.header):
        is_text = place < len(named_columns(summary)) or name == LIMITED_BY
        grid.add_column(Text(name), justify="left" if is_text else "right", overflow="fold")
    rows = iter(table.rows)
    for contest in ranked(summary):
        if grid.rows:
            grid.add_row()
        for cell in contest:
            grid.add_row(*map(Text, next(rows)), style="bold" if cell.rank == 1 else _STYLES.get(cell_verdict(cell)))
    for line in console.render_lines(grid, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text, soft_wrap=True)
    if any(text.endswith("*") for row in table.rows for text in row[len(summary.grid) :]):
        console.print(Text(FEW_SAMPLES, "dim"))
