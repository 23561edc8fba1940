"""The entries of a CSV file, as spreadsheets save it."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TextIO

from loadgen.errors import UsageError
from loadgen.workload.data import columns
from loadgen.workload.data.entries import ENTRY_LIMIT, PADDING, Entry, bounded_lines
from loadgen.workload.data.row import BadRow

DELIMITERS = ",;\t|"
_MAX_HEADER_CHARS = 4000  # a longer line is a prompt
_MAX_NAME_WORDS = 4  # a sentence can hold the word "text" between two commas, but its other parts are longer
_MAX_NAME_CHARS = 80  # no more of a cell is compared with the header, since it may be a whole prompt
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z][A-Z/0]+[!?]|#{3,})")
_DECORATION = re.compile(r"#|```|-{3}|(grand )?totals?:?$|sum:?$", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    delimiter: str
    names: list[str]

    @cached_property
    def cells_needed(self) -> int:
        """A row may leave out the cells after the last essential one."""
        return max(place for place, name in enumerate(self.names, 1) if name in columns.ESSENTIAL)

    def repeated_name(self) -> str | None:
        for name in self.names:
            if name in columns.ESSENTIAL and self.names.count(name) > 1:
                return name
        return None


def header_in(line: str) -> Header | None:
    """The header that this line is, if it names a prompt or its length. The most columns win."""
    if len(line) >= _MAX_HEADER_CHARS:
        return None
    line = line.lstrip("#\ufeff")
    headers = []
    for delimiter in DELIMITERS:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        names = [columns.name_of(cell) for cell in cells]
        has_prompt = columns.INPUT in names or columns.TEXT in names
        if has_prompt and all(len(cell.split()) <= _MAX_NAME_WORDS for cell in cells):
            headers.append(Header(delimiter, names))
    return max(headers, key=lambda header: len(header.names), default=None)


def table_entries(file: TextIO) -> Iterator[Entry]:
    csv.field_size_limit(ENTRY_LIMIT)
    lines = bounded_lines(file)
    header_line, header = _skip_to_header(lines)
    repeated = header.repeated_name()
    if repeated:
        yield Entry(header_line, BadRow(f"two columns give the {repeated}; remove one"))
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    line = header_line + 1
    try:
        for raw_cells in reader:
            fields = _fields(raw_cells, header)
            if fields is not None:
                yield Entry(line, fields)
            line = header_line + reader.line_num + 1  # a quoted cell can span lines
    except csv.Error as error:
        yield Entry(line, BadRow(str(error)))


def _skip_to_header(lines: Iterator[str]) -> tuple[int, Header]:
    """A title, or Excel's `sep=;`, may stand above it."""
    for number, line in enumerate(lines, 1):
        header = header_in(line.strip("\n"))
        if header:
            return number, header
    raise UsageError("no header row names the columns.")


def _fields(raw_cells: list[str], header: Header) -> dict[str, str] | BadRow | None:
    """A row's cells by name. None for a row that holds no data."""
    names = header.names
    cells = [cell.strip(PADDING) for cell in raw_cells]
    if not any(cells) or _is_decoration(cells, names):
        return None
    if len(names) == 1:  # with one column, people do not quote their commas
        return {names[0]: header.delimiter.join(raw_cells).strip(PADDING)}
    surplus = cells[len(names) :]
    if len(cells) < header.cells_needed or any(surplus):
        return BadRow(f"{len(cells)} cells under {len(names)} columns; quote cells with {header.delimiter!r}")
    return dict(zip(names, cells, strict=False))


def _is_decoration(cells: list[str], names: list[str]) -> bool:
    """A comment, a repeated header, a rule or a row of totals: what people add around their data."""
    first = cells[0]
    if first[:1].isdigit():
        return False
    if _SPREADSHEET_ERROR.fullmatch(first):  # it looks like a comment, but is a broken row
        return False
    if [columns.name_of(cell[:_MAX_NAME_CHARS]) for cell in cells] == names:
        return True
    if names[0] == columns.TEXT:  # a prompt may start with anything
        return False
    label = first or "".join(cells)
    return bool(_DECORATION.match(label))
