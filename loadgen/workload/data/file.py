"""A data file: its rows as a stream, and a look at its head before load starts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from loadgen.errors import UsageError
from loadgen.model.request import Skipped
from loadgen.text import one_line
from loadgen.workload.data.clock import Clock
from loadgen.workload.data.entries import Entry
from loadgen.workload.data.formats import read_row
from loadgen.workload.data.json_entries import HeldRow, held_entries, hold
from loadgen.workload.data.layouts import Layout, detect, file_entries
from loadgen.workload.data.row import Row

# The head is read before load starts, so a huge file must not keep the user waiting.
_HEAD_ROWS = 20_000
_HEAD_S = 0.4
_HEAD_MIN_ROWS = 500  # however slow the machine, so that a small file gets the same check everywhere

_BAD_ROW = "bad_row"
_EMPTY_ROW = "empty_row"


@dataclass(frozen=True)
class DataFile:
    """Rows that can be read again and again, in any process."""

    path: Path | None  # None for rows in memory
    layout: Layout
    held: tuple[HeldRow, ...] = field(default=(), repr=False)  # those rows, each as a line of JSONL

    @property
    def name(self) -> str:
        """What messages call it."""
        if self.path is None:
            return "data"
        return str(self.path)

    def rows(self) -> Iterator[Row | Skipped]:
        clock = Clock()
        table = self.layout is Layout.TABLE
        number = 0
        try:
            for entry in self._entries():
                number = entry.number
                yield self._read(entry, clock, table)
        except UsageError as error:  # such as a gzip file that breaks off
            yield Skipped(_BAD_ROW, f"after {self._place(number)}: {error.message.rstrip('.')}")

    def _entries(self) -> Iterator[Entry]:
        if self.path is None:
            return held_entries(self.held)
        return file_entries(self.path, self.layout)

    def _read(self, entry: Entry, clock: Clock, table: bool) -> Row | Skipped:
        try:
            row = read_row(entry.value, clock, table)
        except (ValueError, TypeError, RecursionError) as error:
            return Skipped(_BAD_ROW, f"{self._place(entry.number)}: {one_line(str(error))}")
        if row.empty:
            return Skipped(_EMPTY_ROW, self._place(entry.number))
        return row

    def _place(self, number: int) -> str:
        if self.path is None:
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
    from_ids: bool = False  # some give token ids
    last_time: float = 0.0
    notices: list[str] = field(default_factory=list)

    def add(self, row: Row) -> None:
        self.rows += 1
        if self.api is None:
            self.api = row.api
        if row.from_ids:
            self.from_ids = True
        if row.delay is not None:
            self.timed = True
        if row.time is not None:
            self.timed = True
            if row.time < self.last_time:
                self.backwards += 1
            self.last_time = row.time


def open_data(path: Path, skip_bad_rows: bool = False) -> tuple[DataFile, Head]:
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file.", "Save the requests to a file: it is read more than once.")
    file = DataFile(path, detect(path))
    return file, _checked_head(file, skip_bad_rows)


def open_rows(rows: Sequence[object], skip_bad_rows: bool = False) -> tuple[DataFile, Head]:
    """Rows in memory, each as one line of JSONL would decode. Messages count them from 1, as they do lines."""
    if isinstance(rows, str | bytes | Mapping):  # its letters or keys would be sent as prompts
        raise UsageError(f"data should be a list of rows, not {type(rows).__name__}.", "Put a single row in a list.")
    file = DataFile(None, Layout.JSONL, tuple(map(hold, rows)))
    return file, _checked_head(file, skip_bad_rows)


def _checked_head(file: DataFile, skip_bad_rows: bool) -> Head:
    head = _read_head(file, skip_bad_rows)
    if not head.rows:
        raise UsageError(f"{file.name} holds no request that can be sent.", "docs/data-files.md lists the formats.")
    if head.from_ids:
        head.notices.append("Token ids belong to one tokenizer, so text of the same length is sent instead.")
    return head


def _read_head(file: DataFile, skip_bad_rows: bool) -> Head:
    head = Head()
    deadline = monotonic() + _HEAD_S
    for seen, row in enumerate(file.rows()):
        if isinstance(row, Row):
            head.add(row)
        elif row.reason == _BAD_ROW and not skip_bad_rows:
            raise UsageError(f"{file.name}, {row.detail}.", "Mend that row, or pass --skip-bad-rows.")
        if head.rows and _seen_enough(seen, deadline):
            head.whole = False
            break
    return head


def _seen_enough(seen: int, deadline: float) -> bool:
    if seen >= _HEAD_ROWS:
        return True
    return seen >= _HEAD_MIN_ROWS and monotonic() > deadline
