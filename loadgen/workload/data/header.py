"""Find a table's header. A prompt can look like one, and a header need not name anything that loadgen knows."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from loadgen.workload.data.columns import PROMPT_ROLES, Role, plain, role_of
from loadgen.workload.data.entries import COMMENT, PADDING

DELIMITERS = ",;\t|"
_JUDGED_ROWS = 40  # enough for a title or a few broken rows to be outvoted
_MAX_HEADER_CHARS = 4000  # a longer line is a prompt
_MAX_NAME_WORDS = 4  # a sentence can hold the word "text" between two commas, but its other parts are longer
_MAX_TITLE_LINES = 6
_FITTING_SHARE = 0.6  # of the rows under a header that has a known name
_FITTING_SHARE_IF_UNKNOWN = 0.9
_SIGNS_NEEDED = 2  # of three: it reads as names, the rows under it fit, and no prompt stands above it
_NAME = re.compile(r"[^\W\d][\w ./#%:'-]*(\(.*\)|\[.*\])?")
_SENTENCE = re.compile(r"[?!？！。]|\w\w\w\w\.$")
_NUMBER = re.compile(r"-?[\d.,:/ -]+")
_ESSENTIAL = (*PROMPT_ROLES, Role.OUTPUT_TOKENS, Role.TIMESTAMP)


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: tuple[str, ...]
    chosen: frozenset[str] = frozenset()  # the names that --column gives, made plain

    def is_essential(self, name: str) -> bool:
        return role_of(name) in _ESSENTIAL or plain(name) in self.chosen

    @cached_property
    def has_prompt(self) -> bool:
        return any(role_of(name) in PROMPT_ROLES or plain(name) in self.chosen for name in self.names)

    @cached_property
    def known(self) -> int:
        return sum(bool(role_of(name)) or plain(name) in self.chosen for name in self.names)

    @cached_property
    def cells_needed(self) -> int:
        """A row may leave out the cells after the last essential one."""
        return max((place for place, name in enumerate(self.names, 1) if self.is_essential(name)), default=1)


def find_header(lines: Sequence[str], chosen: Collection[str], named_as_table: bool) -> Header | None:
    """`lines` are a file's first. `named_as_table`: its name ends in .csv, which decides a close call."""
    names = frozenset(plain(part) for name in chosen for part in (name, *name.split("+")))
    found: Header | None = None
    for number, line in enumerate(lines[:_JUDGED_ROWS], 1):
        # With more columns, a line is more surely a header.
        for header in sorted(_readings(number, line, names), key=lambda header: -len(header.names)):
            if not _heads_a_table(header, lines, named_as_table):
                continue
            if header.has_prompt and not (found and _is_row_of(found, header, lines)):
                return header
            found = found or header
    return found


def _readings(number: int, line: str, chosen: frozenset[str]) -> Iterator[Header]:
    if len(line) >= _MAX_HEADER_CHARS:
        return
    line = line.strip("\n").lstrip("#\ufeff")  # a header may be written as a comment
    for delimiter in DELIMITERS:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        names = tuple(cell.strip(PADDING) for cell in cells)
        if any(names) and (len(names) > 1 or delimiter == DELIMITERS[0]):
            yield Header(number, delimiter, names, chosen)


def _heads_a_table(header: Header, lines: Sequence[str], named_as_table: bool) -> bool:
    above = [line.strip(PADDING) for line in lines[: header.line - 1] if not COMMENT.match(line)]
    on_top = _is_title(above, named_as_table)
    names = [name for name in header.names if name]
    wordy = any(len(name.split()) > _MAX_NAME_WORDS or _SENTENCE.search(name) for name in names)
    if len(header.names) == 1:  # among prompts, a line that says "text" is one more
        stands_alone = any(above) and not "".join(lines[header.line : header.line + 1]).strip(PADDING)
        return header.has_prompt and on_top and not stands_alone and (not wordy or bool(header.chosen))
    # A sentence has a space after each comma. Few tables do.
    spaced = not named_as_table and header.delimiter != "\t" and f"{header.delimiter} " in lines[header.line - 1]
    rows = _rows_under(header, lines)
    fitting = sum(len(row) == len(header.names) for row in rows) / max(1, len(rows))
    if header.has_prompt:
        reads_as_names = header.known == len(names) or not (spaced or wordy)
        is_sentence = spaced and names[0][0].isupper() and names[-1][0].islower()
        fits = fitting >= _FITTING_SHARE and not is_sentence and not _is_data(header)
        return reads_as_names + fits + on_top >= _SIGNS_NEEDED
    if wordy or spaced or not all(map(_NAME.fullmatch, names)):
        return False
    # Only a data frame's index, or a delimiter at the end, has no name.
    distinct = len(set(names)) == len(names) >= max(2, len(header.names) - 2)
    return distinct and on_top and fitting >= _FITTING_SHARE_IF_UNKNOWN


def _is_title(above: list[str], named_as_table: bool) -> bool:
    """Whether these lines are no prompts, but at most a title that stands apart."""
    if not any(above) or above[-1].startswith("sep="):
        return True
    if len(above) > _MAX_TITLE_LINES or any(map(_SENTENCE.search, above)):
        return False
    return named_as_table or not above[-1].strip(DELIMITERS)


def _rows_under(header: Header, lines: Sequence[str]) -> list[list[str]]:
    reader = csv.reader(lines[header.line :], delimiter=header.delimiter, skipinitialspace=True)
    rows = (row for row in reader if "".join(row).strip(PADDING) and not COMMENT.match(row[0]))
    return list(islice(rows, _JUDGED_ROWS))


def _is_data(header: Header) -> bool:
    return any(map(_NUMBER.fullmatch, header.names))


def _is_row_of(earlier: Header, later: Header, lines: Sequence[str]) -> bool:
    """A table may have "text" or "question" among its values, as the type of a row."""
    set_apart = not lines[later.line - 2].strip(PADDING + DELIMITERS)
    same_width = len(later.names) == len(earlier.names)
    return same_width and not set_apart and (later.known == 1 or _is_data(later))
