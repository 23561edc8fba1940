"""The entries of a CSV file, as spreadsheets save it."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

from loadgen.workload.data.columns import PROMPT_ROLES, Role, plain, role_of
from loadgen.workload.data.entries import PADDING, Entry, bounded_lines
from loadgen.workload.data.fields import quoted
from loadgen.workload.data.header import Header
from loadgen.workload.data.row import BadRow

_MAX_NAME_CHARS = 80  # no more of a cell is compared with the header, since it may be a whole prompt
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z][A-Z/0]+[!?]|#{3,})")
_REMARK = re.compile(r"#(?!\d)|```|:?-{3}")  # "#1" is a row's number
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_FENCE = "```"
_END = "\x1a\0\x1a"  # put after the last line. It is only padding, unless a quote that is still open takes it in.


def table_entries(file: TextIO, header: Header) -> Iterator[Entry]:
    for name in header.names:
        if header.is_essential(name) and header.names.count(name) > 1:
            yield Entry(header.line, BadRow(f"two columns are named {quoted(name)}", "Rename or remove one."))
            return
    lines = islice(bounded_lines(file), header.line, None)
    reader = csv.reader(chain(lines, [_END]), delimiter=header.delimiter, skipinitialspace=True)
    texts = [place for place, name in enumerate(header.names) if _holds_text(name, header)]
    line = header.line + 1
    try:
        for raw_cells in reader:
            cells = [cell.strip(PADDING) for cell in raw_cells]
            if any(cells) and not _is_decoration(cells, header, texts):
                yield Entry(line, _fields(raw_cells, cells, header))
            line = header.line + reader.line_num + 1  # a quoted cell can span lines
    except csv.Error as error:
        yield Entry(line, BadRow(str(error)))


def _holds_text(name: str, header: Header) -> bool:
    return (role_of(name) in PROMPT_ROLES and role_of(name) is not Role.INPUT_TOKENS) or plain(name) in header.chosen


def _fields(raw_cells: list[str], cells: list[str], header: Header) -> dict[str, str] | BadRow:
    names = header.names
    if raw_cells[-1].endswith(_END):
        return BadRow("a quote is opened and never closed, so nothing after it can be read")
    if len(names) == 1:  # with one column, people do not quote their commas
        return {names[0]: header.delimiter.join(raw_cells).strip(PADDING)}
    surplus = cells[len(names) :]
    if len(cells) < header.cells_needed or any(surplus):
        return BadRow(f"{len(cells)} cells under {len(names)} columns; quote cells with {header.delimiter!r}")
    return dict(zip(names, cells, strict=False))


def _is_decoration(cells: list[str], header: Header, texts: list[int]) -> bool:
    """A comment, a repeated header, a rule or a row of totals: what people add around their data.

    `texts` are the places of the columns that hold a prompt, which may start with anything.
    """
    first = cells[0]
    if first[:1].isdigit() or _SPREADSHEET_ERROR.fullmatch(first):  # the latter is a broken row, and no comment
        return False
    if cells == [_FENCE] or _repeats_header(cells, header):
        return True
    place, label = next((place, cell) for place, cell in enumerate(cells) if cell)
    if not "".join(cells).strip("-:"):
        return len(cells) > 1 or place not in texts
    if place in texts:
        return False
    has_text = any(cells[place] for place in texts if place < len(cells))
    return bool(_REMARK.match(label) or (_TOTAL.fullmatch(label) and not has_text))


def _repeats_header(cells: list[str], header: Header) -> bool:
    if len(cells) != len(header.names):
        return False
    return all(plain(cell[:_MAX_NAME_CHARS]) == plain(name) for cell, name in zip(cells, header.names, strict=True))
