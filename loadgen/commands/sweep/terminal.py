"""A sweep's closing screen."""

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from loadgen.commands.sweep.verdict import cell_verdict
from loadgen.commands.sweep.view import LEVEL_COLUMNS, cells_table, ranked, sweep_facts
from loadgen.model.sweep import SweepSummary
from loadgen.report import terminal
from loadgen.report.cells import FEW_SAMPLES
from loadgen.report.facts import Fact
from loadgen.text import one_line, printable

_FACT_WIDTH = 400
_GAP = "  "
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
    widths = [max(map(cell_len, column)) for column in zip(table.header, *table.rows, strict=True)]
    names = len(summary.grid)
    places = _that_fit(widths, names, console.width)

    def print_row(row: list[str], style: str) -> None:
        texts = []
        for place in places:
            padding = " " * (widths[place] - cell_len(row[place]))
            is_figure = names <= place < len(row) - 1
            texts.append(padding + row[place] if is_figure else row[place] + padding)
        console.print(Text(_GAP.join(texts).rstrip(), style), soft_wrap=True)

    console.print(Text(table.title, "bold"))
    print_row(table.header, "dim")
    rows = iter(table.rows)
    for number, contest in enumerate(ranked(summary)):
        if number:
            console.print()
        for cell in contest:
            print_row(next(rows), "bold" if cell.rank == 1 else _STYLES.get(cell_verdict(cell), ""))
    if any(row[place].endswith("*") for row in table.rows for place in places[names:]):
        console.print(Text(FEW_SAMPLES, "dim"))


def _that_fit(widths: list[int], names: int, room: int) -> list[int]:
    """The places of the columns to show. A narrow terminal loses figures that the page has, and no word is broken."""
    places = list(range(len(widths)))
    requests_per_s, tokens_per_s, *slos = places[names + len(LEVEL_COLUMNS) : -1]
    for spare in (requests_per_s, *reversed(slos), tokens_per_s):
        if sum(widths[place] + len(_GAP) for place in places) - len(_GAP) > room:
            places.remove(spare)
    return places
