"""A data file: its rows as a stream, and a look at its head before load starts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from loadgen.errors import UsageError
from loadgen.model.format import Json
from loadgen.model.request import Skipped
from loadgen.text import one_line
from loadgen.workload.data.clock import TraceClock
from loadgen.workload.data.entries import Entry
from loadgen.workload.data.formats import read_row
from loadgen.workload.data.frames import unframed
from loadgen.workload.data.json_entries import HeldRow, held_entries, hold
from loadgen.workload.data.layouts import Layout, Syntax, detect, file_entries
from loadgen.workload.data.reading import Choices, Reading, settle
from loadgen.workload.data.row import MEND_OR_SKIP, BadRow, Origin, Row

# The head is read before load starts, so a huge file must not keep the user waiting.
_HEAD_ROWS = 20_000
_HEAD_S = 0.4
_HEAD_MIN_ROWS = 500  # however slow the machine, so that a small file gets the same check everywhere
_SAMPLED_ENTRIES = 300  # for what holds in all of a file. A trace may open with dozens of rows at one time.
_SAMPLED_CHARS = 8 << 20  # they are held in memory
_MOST_ORIGINS = 50  # a file whose rows all differ in their keys must not fill the notice
_MOST_PARAMS = 500  # each row is compared with all that are kept

_BAD_ROW = "bad_row"
_EMPTY_ROW = "empty_row"
_PROBLEM_WIDTH = 600  # it may list the columns
_NO_CHOICES = Choices()


class _Problem(NamedTuple):
    detail: str
    hint: str


@dataclass(frozen=True)
class DataFile:
    """Rows that can be read again and again, in any process."""

    path: Path | None  # None for rows in memory
    layout: Layout
    reading: Reading
    held: tuple[HeldRow, ...] = field(default=(), repr=False)  # those rows, each as a line of JSONL

    @property
    def name(self) -> str:
        """What messages call it."""
        return _name(self.path)

    def rows(self) -> Iterator[Row | Skipped]:
        for row in self.results():
            yield Skipped(_BAD_ROW, row.detail) if isinstance(row, _Problem) else row

    def results(self) -> Iterator[Row | Skipped | _Problem]:
        clock = TraceClock()
        number = 0
        try:
            for entry in _entries(self.path, self.layout, self.held):
                number = entry.number
                yield self._read(entry, clock)
        except UsageError as error:  # such as a gzip file that breaks off
            yield _Problem(f"after {self._place(number)}: {error.message.rstrip('.')}", error.hint)

    def _read(self, entry: Entry, clock: TraceClock) -> Row | Skipped | _Problem:
        try:
            row = read_row(entry.value, self.reading, clock)
        except (ValueError, TypeError, RecursionError) as error:
            hint = error.hint if isinstance(error, BadRow) else MEND_OR_SKIP
            return _Problem(f"{self._place(entry.number)}: {one_line(str(error), _PROBLEM_WIDTH)}", hint)
        if row.empty:
            return Skipped(_EMPTY_ROW, self._place(entry.number))
        return row

    def _place(self, number: int) -> str:
        if self.path is None or self.layout.syntax is Syntax.PARQUET:
            return f"row {number}"
        return f"line {number}"


@dataclass
class Head:
    """What the first rows show."""

    rows: int = 0
    whole: bool = True  # they are all of the file
    timed: bool = False
    backwards: int = 0  # how many are earlier than the row before
    api: str | None = None  # that of the first request body
    last_time: float = 0.0
    origins: list[Origin] = field(default_factory=list)  # each way in which they were read
    params: list[Json] = field(default_factory=list)  # each set of fields that they send, which may hold keys

    def add(self, row: Row) -> None:
        self.rows += 1
        if self.api is None:
            self.api = row.api
        if len(self.origins) < _MOST_ORIGINS and row.origin not in self.origins:
            self.origins.append(row.origin)
        if row.params and len(self.params) < _MOST_PARAMS and row.params not in self.params:
            self.params.append(row.params)
        if row.delay is not None:
            self.timed = True
        if row.time is not None:
            self.timed = True
            if row.time < self.last_time:
                self.backwards += 1
            self.last_time = row.time


def open_data(path: Path, choices: Choices = _NO_CHOICES) -> tuple[DataFile, Head]:
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file.", "Save the requests to a file: it is read more than once.")
    return _opened(path, detect(path, choices.columns.values()), (), choices)


def open_rows(rows: Sequence[object], choices: Choices = _NO_CHOICES) -> tuple[DataFile, Head]:
    """Rows in memory, each as one line of JSONL would decode. Messages count them from 1, as they do lines."""
    if isinstance(rows, str | bytes | Mapping):  # its letters or keys would be sent as prompts
        raise UsageError(f"data should be a list of rows, not {type(rows).__name__}.", "Put a single row in a list.")
    return _opened(None, Layout(Syntax.JSONL), tuple(map(hold, rows)), choices)


def _name(path: Path | None) -> str:
    return "data" if path is None else str(path)


def _entries(path: Path | None, layout: Layout, held: tuple[HeldRow, ...]) -> Iterator[Entry]:
    entries = held_entries(held) if path is None else file_entries(path, layout)
    return unframed(entries) if layout.syntax in (Syntax.JSON, Syntax.JSONL) else entries


def _opened(path: Path | None, layout: Layout, held: tuple[HeldRow, ...], choices: Choices) -> tuple[DataFile, Head]:
    sample = list(_sample(_entries(path, layout, held)))
    reading = settle(_name(path), sample, choices, table=layout.syntax is Syntax.TABLE)
    file = DataFile(path, layout, reading, held)
    return file, _read_head(file, choices.skip_bad_rows)


def _sample(entries: Iterator[Entry]) -> Iterator[Json]:
    size = 0
    try:
        for entry in islice(entries, _SAMPLED_ENTRIES):
            if isinstance(entry.value, dict):
                yield entry.value
                size += len(str(entry.value))
            if size > _SAMPLED_CHARS:
                return
    except RecursionError:
        return  # that row is met again as a bad one
    except UsageError:
        if not size:  # otherwise that is too, and may be skipped
            raise


def _read_head(file: DataFile, skip_bad_rows: bool) -> Head:
    head = Head()
    problem: _Problem | None = None
    deadline = monotonic() + _HEAD_S
    for seen, row in enumerate(file.results()):
        if isinstance(row, Row):
            head.add(row)
        elif isinstance(row, _Problem):
            problem = problem or row
            if not skip_bad_rows or (not head.rows and seen >= _HEAD_ROWS):
                break
        if head.rows and _seen_enough(seen, deadline):
            head.whole = False
            break
    if problem and not (skip_bad_rows and head.rows):
        raise UsageError(f"{file.name}, {problem.detail}.", problem.hint)
    if not head.rows:
        raise UsageError(f"{file.name} holds no request that can be sent.", "docs/data-files.md lists the formats.")
    return head


def _seen_enough(seen: int, deadline: float) -> bool:
    if seen >= _HEAD_ROWS:
        return True
    return seen >= _HEAD_MIN_ROWS and monotonic() > deadline
