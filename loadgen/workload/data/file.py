"""A data file: its rows as a stream, and a look at its head before load starts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from loadgen.errors import UsageError
from loadgen.model import Api, Skipped
from loadgen.text import one_line
from loadgen.workload.data.clock import Clock
from loadgen.workload.data.layouts import detect, entries
from loadgen.workload.data.rows import Row, read_row

_HEAD_ROWS = 20_000
_HEAD_S = 0.4


@dataclass(frozen=True)
class DataFile:
    path: Path
    layout: str

    def rows(self) -> Iterator[Row | Skipped]:
        clock, line = Clock(), 0
        try:
            for line, entry in entries(self.path, self.layout):
                try:
                    row = read_row(entry, clock, self.layout == "table")
                except (ValueError, TypeError, RecursionError) as error:
                    yield Skipped("bad_row", f"line {line}: {one_line(str(error))}")
                else:
                    yield Skipped("empty_row", f"line {line}") if row.empty else row
        except UsageError as error:  # such as a gzip file that breaks off
            yield Skipped("bad_row", f"after line {line}: {error.message.rstrip('.')}")


@dataclass
class Head:
    """What the first rows show."""

    rows: int = 0
    whole: bool = True  # they are all of the file
    timed: bool = False
    backwards: int = 0
    api: Api | None = None
    notices: list[str] = field(default_factory=list)


def open_data(path: Path, skip_bad_rows: bool = False) -> tuple[DataFile, Head]:
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file.", "Save the requests to a file: it is read more than once.")
    file, head, deadline = DataFile(path, detect(path)), Head(), monotonic() + _HEAD_S
    last, from_ids = 0.0, False
    for seen, row in enumerate(file.rows()):
        if isinstance(row, Row):
            head.rows += 1
            head.timed |= row.time is not None or row.delay is not None
            head.api = head.api or row.api
            from_ids |= row.from_ids
            if row.time is not None:
                head.backwards, last = head.backwards + (row.time < last), row.time
        elif row.reason == "bad_row" and not skip_bad_rows:
            raise UsageError(f"{path}, {row.detail}.", "Mend that row, or pass --skip-bad-rows.")
        if head.rows and (seen >= _HEAD_ROWS or (seen >= 500 and monotonic() > deadline)):
            head.whole = False
            break
    if not head.rows:
        raise UsageError(f"{path} holds no request that can be sent.", "docs/data-files.md lists the formats.")
    if from_ids:
        head.notices.append("Token ids belong to one tokenizer, so text of the same length is sent instead.")
    return file, head
