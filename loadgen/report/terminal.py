"""Renders a document in the terminal. Import it late, because rich is slow to load."""

from collections.abc import Collection, Iterable, Sequence
from typing import TextIO

import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from loadgen.report.cells import FEW_SAMPLES
from loadgen.report.document import Card, Detail, Document, Fact
from loadgen.report.tables import Table
from loadgen.text import one_line, printable

_VERDICT_STYLES = {"passed": "green", "failed": "red"}
_ROW_STYLES = {"best": "bold", "warn": "yellow", "bad": "red"}
_LOG_WIDTH = 2000  # in a log file, a wrapped line is harder to search than a long one
_LABEL_WIDTH = 14
_MARGIN = "  "
_NARROWEST_TEXT = 20
_COLUMN_GAP = 2
# The closing screen should fit a terminal. The page has everything.
_HEADLINE_WIDTH = 900
_FACT_WIDTH = 600
_QUOTE_WIDTH = 300
_MOST_NOTES = 6
_MOST_MINOR_CARDS = 3


def console_for(out: TextIO) -> Console:
    return Console(file=out, highlight=False, markup=False, emoji=False, width=None if out.isatty() else _LOG_WIDTH)


def print_document(
    console: Console, document: Document, detail: Detail = Detail.CLOSING_SCREEN, already_noted: Collection[str] = ()
) -> None:
    """Print the tables first, so that the verdict stays on the screen however long they are."""
    sections = document.sections_at(detail)
    console.print()
    for section in sections:
        if section.table:
            print_table(console, section.table)
            console.print()
    print_verdict(console, document)
    console.print()
    for section in sections:
        _print_cards(console, section.cards)
    notes = [Fact("Note", text) for text in document.notes if text not in already_noted]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [Fact("", f"and {len(notes) - _MOST_NOTES:,} more in the report")]
    _print_facts(console, [*document.brief_facts(), *notes])
    # These are for copying, so they are never wrapped.
    if report := document.page or document.folder:
        _print_line(console, "Report", Text(printable(report)))
    if document.next_command:
        _print_line(console, "Next", Text(printable(document.next_command)))


def print_verdict(console: Console, document: Document) -> None:
    word = document.badge.text.upper()
    colour = _VERDICT_STYLES.get(document.badge.colour, "yellow")
    console.print(Text.assemble((word, f"bold {colour}"), "  ", (one_line(document.headline, _HEADLINE_WIDTH), "bold")))


def print_table(console: Console, table: Table) -> None:
    columns = _columns_that_fit(table, console.width)
    grid = rich.table.Table(box=None, pad_edge=False, padding=(0, _COLUMN_GAP // 2), header_style="dim")
    for column in columns:
        grid.add_column(Text(table.header[column]), justify="right" if column in table.figures else "left")
    for cells, style in table.styled_rows():
        if style.starts_group and grid.rows:
            grid.add_row()
        grid.add_row(*(Text(cells[column]) for column in columns), style=_ROW_STYLES.get(style.emphasis))
    if table.title:
        console.print(Text(one_line(table.title), "bold"))
    for line in console.render_lines(grid, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text, soft_wrap=True)
    if table.has_few_samples():
        console.print(Text(FEW_SAMPLES, "dim"))


def _columns_that_fit(table: Table, room: int) -> list[int]:
    widths = [max(map(cell_len, cells)) for cells in zip(table.header, *table.rows, strict=True)]
    columns = list(range(len(widths)))
    for optional in table.optional:
        if sum(widths[column] + _COLUMN_GAP for column in columns) - _COLUMN_GAP > room:
            columns.remove(optional)
    return columns


def _print_cards(console: Console, cards: Sequence[Card]) -> None:
    left_out = [card for card in cards if not card.fails][_MOST_MINOR_CARDS:]
    for card in cards:
        if card not in left_out:
            _print_facts(console, [Fact(card.name, card.title)], "bold" if card.fails else "")
            _print_facts(console, [Fact("", line) for line in card.lines])
            console.print()
    if left_out:
        _print_facts(console, [Fact("", f"and {len(left_out):,} more in the report")])
        console.print()


def _print_facts(console: Console, facts: Iterable[Fact], style: str = "") -> None:
    room = max(_NARROWEST_TEXT, console.width - len(_MARGIN) - _LABEL_WIDTH - 1)
    for fact in facts:
        label = one_line(fact.label)
        if len(label) > _LABEL_WIDTH:
            _print_line(console, label, Text())
            label = ""
        text = one_line(fact.text, _QUOTE_WIDTH if fact.style == "quoted" else _FACT_WIDTH)
        for line in Text(text, style).wrap(console, room, overflow="fold"):
            line.rstrip()
            _print_line(console, label, line)
            label = ""


def _print_line(console: Console, label: str, text: Text) -> None:
    console.print(Text.assemble((f"{_MARGIN}{label:<{_LABEL_WIDTH}} ", "dim"), text), soft_wrap=True)
