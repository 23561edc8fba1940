"""Read CSV and similar tables: find the header, then read the rows under it."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import mode

from loadgen.workload.data.columns import TEXT_ROLES, BadRow, Entry, Role, normalized, quoted, role_of

PADDING = " \t\r\n\x1a\0\ufeff\u00a0\u200b"  # white space, and the invisible marks that editors leave
_DELIMITERS = ",;\t|"
_NUMBER_ROLES = (Role.INPUT_TOKENS, Role.OUTPUT_TOKENS, Role.TIMESTAMP)
_HEADER_LINES = 40  # a header is looked for this far down
_LONGEST_HEADER = 4000  # characters
_NAME_WORDS = 4  # at most
_NAME = re.compile(r"[^\W\d][\w ./#%:'-]{0,40}(\(.*\)|\[.*\])?")
_SENTENCE = re.compile(r"[?!？！。]|\w{4}\.$|^[A-Z][a-z]+[a-z ]*(, [a-z ]+)+$")
_NOT_CONTENT = re.compile(r"$|#|//|```|sep=")
_NUMBERS = re.compile(r'[\d.:/"TZ+-]+([\s,;|]+[\d.:/"TZ+-]+)+')
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    """A header is the line that names a table's columns."""

    line: int
    delimiter: str
    names: tuple[str, ...]
    roles: tuple[Role | None, ...]  # one for each name

    @property
    def known(self) -> int:
        return sum(role is not None for role in self.roles)

    def places(self, *roles: Role) -> list[int]:
        return [place for place, role in enumerate(self.roles) if role in roles]


def find_header(lines: Sequence[str], named: dict[str, str], is_csv: bool) -> Header | None:
    """Return the first line that names a column of prompts or input lengths, or None if there is none.

    `named` is what --column gives, and `is_csv` says that the file's name ends in .csv or .tsv.
    """
    chosen = {normalized(part): Role(role) for role, name in named.items() for part in (name, *name.split("+"))}
    for number, line in enumerate(lines[:_HEADER_LINES], 1):
        if len(line) > _LONGEST_HEADER:
            continue
        splits = [_as_header(number, line, delimiter, chosen) for delimiter in _DELIMITERS]
        header = max(splits, key=lambda split: (split.known, len(split.names)))
        if header.places(*TEXT_ROLES, Role.INPUT_TOKENS) and _is_header(header, lines, is_csv):
            return header
    return None


def _as_header(number: int, line: str, delimiter: str, chosen: dict[str, Role]) -> Header:
    names = _cells(line.lstrip("#\ufeff"), delimiter)  # a header may be written as a comment
    roles = [chosen.get(normalized(name)) or (None if _SENTENCE.search(name) else role_of(name)) for name in names]
    return Header(number, delimiter, tuple(names), tuple(roles))


def _is_header(header: Header, lines: Sequence[str], is_csv: bool) -> bool:
    """Tell a header from a prompt or a row that happens to hold a word such as "text"."""
    line = lines[header.line - 1].strip(PADDING)
    may_be_prose = not is_csv and f"{header.delimiter} " in line  # a sentence has a space after each comma
    if header.known > 1 and (header.known == len(header.names) or not may_be_prose):
        return True
    below = "".join(lines[header.line : header.line + 1]).strip(PADDING)
    is_wordy = _SENTENCE.search(line) or any(len(name.split()) > _NAME_WORDS for name in header.names)
    if may_be_prose and is_wordy and not any(map(str.isdigit, _cells(below, header.delimiter))):
        return False
    # With one known name, it must stand at the top, or be set apart from a title above it.
    above = [text.strip(PADDING + _DELIMITERS) for text in lines[: header.line - 1]]
    titles = [text for text in above if not _NOT_CONTENT.match(text)]
    if not titles:
        return True
    if len(header.names) > 1:
        # Under a line that is as wide, it is a row of a table whose own header is unknown.
        is_row = len(_cells(above[-1], header.delimiter)) == len(header.names)
        return not above[-1] or not (is_row or may_be_prose)
    return (is_csv or not above[-1]) and bool(below) and not any(map(_SENTENCE.search, titles))


def unknown_table(lines: Sequence[str], is_csv: bool) -> list[str]:
    """Return the first row's cells if lines with no known header still look like a table, and otherwise none."""
    if not lines:
        return []
    if sum(bool(_NUMBERS.fullmatch(line)) for line in lines) >= len(lines) / 2:
        return re.split(f"[{_DELIMITERS}]", lines[0])
    for delimiter in _DELIMITERS:
        rows = [_cells(line, delimiter) for line in lines]
        width = mode(map(len, rows))
        fitting = [(line, row) for line, row in zip(lines, rows, strict=True) if len(row) == width]
        if width < 2 or len(fitting) <= max(1, len(rows) / 2):
            continue
        has_numbers = all(sum(map(str.isdigit, row)) > 1 for _, row in fitting[1:])
        first_line, first = fitting[0]
        is_prose = delimiter != "\t" and f"{delimiter} " in first_line
        has_names = all(_NAME.fullmatch(cell) for cell in first if cell)
        if has_numbers or (not is_prose and (is_csv or has_names)):
            return first
    return []


def _cells(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip(PADDING) for cell in row]


def read_table(lines: Iterator[str], header: Header) -> Iterator[Entry]:
    """Yield each row as a dict. A comment or a row of totals is yielded as None, so that it can be reported."""
    essential = header.places(*TEXT_ROLES, *_NUMBER_ROLES)
    for place in essential:
        if header.names.count(name := header.names[place]) > 1:
            yield Entry(header.line, BadRow(f"two columns are named {quoted(name)}", "Rename or remove one."))
            return
    texts = header.places(*TEXT_ROLES)
    needed = max(essential) + 1  # a row may leave out the cells after these
    for number, written, cells in _records(islice(lines, header.line, None), header):
        if isinstance(cells, BadRow):
            yield Entry(number, cells)
        elif _is_layout(cells, header):
            continue
        elif _is_remark(written, cells, texts, needed):
            yield Entry(number, None)
        elif len(header.names) == 1:
            yield Entry(number, {header.names[0]: _only_cell(written, cells)})
        elif len(cells) < needed or any(cells[len(header.names) :]):
            problem = f"{len(cells)} cells under {len(header.names)} columns"
            yield Entry(number, BadRow(f"{problem}; put quotes around a cell that holds {header.delimiter!r}"))
        else:
            yield Entry(number, dict(zip(header.names, cells, strict=False)))


def _records(lines: Iterator[str], header: Header) -> Iterator[tuple[int, str, list[str] | BadRow]]:
    """Yield each row's line number, its text as written, and its cells. A quoted cell can span lines."""
    taken: list[str] = []
    ran_out = False

    def take() -> Iterator[str]:
        nonlocal ran_out
        for line in lines:
            taken.append(line)
            yield line
        ran_out = True

    number = header.line + 1
    try:
        for cells in csv.reader(take(), delimiter=header.delimiter, skipinitialspace=True):
            if ran_out:
                raise csv.Error("a quote is opened and never closed")
            written = "".join(taken)
            if '"' in written and not _is_well_quoted(written, header.delimiter):
                if len(taken) > 1:
                    raise csv.Error("a quote is opened, and closed in the middle of a later line")
                cells = _as_written(written, header.delimiter)
            yield number, written.strip(PADDING), [cell.strip(PADDING) for cell in cells]
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        yield number, "", BadRow(f"{error}, so nothing after it can be read")


def _is_well_quoted(row: str, delimiter: str) -> bool:
    """Return False if the quotes are part of the text, as in `"Hi" she said`. The csv module would drop those."""
    unpadded = re.sub(f'"[ \u00a0]+(?=[{delimiter}]|$)', '"', row.rstrip(PADDING))
    try:
        next(csv.reader([unpadded], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _as_written(row: str, delimiter: str) -> list[str]:
    """Split a row whose quotes are not CSV's. Where every cell is in quotes, only the inner ones are text."""
    row = row.strip(PADDING)
    separator = f'"{delimiter}"'
    return row[1:-1].split(separator) if separator in row and row[0] == row[-1] == '"' else row.split(delimiter)


def _is_layout(cells: list[str], header: Header) -> bool:
    """Return True for an empty row, a Markdown rule or fence, or the header again."""
    if cells == ["```"] or not "".join(cells).strip("-:" if len(header.names) > 1 else ""):
        return True
    if cells[0][:1].casefold() != header.names[0][:1].casefold():  # this quickly rules out nearly every row
        return False
    return list(map(normalized, cells)) == list(map(normalized, header.names))


def _only_cell(written: str, cells: list[str]) -> str:
    """In a table of one column, people do not quote commas, so a row with commas stays as written."""
    is_padded = written.startswith('"') and not any(cells[1:])
    return cells[0] if len(cells) == 1 or is_padded else written


def _is_remark(written: str, cells: list[str], texts: Collection[int], needed: int) -> bool:
    """Return True for a comment or a row of totals. A whole row that begins with #, such as a tag, is data."""
    filled = [place for place, cell in enumerate(cells) if cell]
    if filled[0] in texts:
        return False  # a prompt may begin with anything
    if written.startswith("#"):
        reads_as_prose = written.startswith("# ") and ", " in written.partition('"')[0]
        return len(filled) == 1 or len(cells) < needed or reads_as_prose
    return bool(_TOTAL.fullmatch(cells[filled[0]])) and not any(place in texts for place in filled)
