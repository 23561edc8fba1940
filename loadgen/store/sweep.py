"""A sweep's folder: sweep.json, its lock, and a folder for each cell."""

import fcntl
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

from loadgen.errors import UsageError
from loadgen.model.sweep import StoredSweep
from loadgen.store.folder import CELLS, REPORT, SUMMARY, SWEEP, damaged, disk_error, read_json, remove, write_json
from loadgen.store.journal import taken

_LOCK = ".lock"  # sweep.json is replaced at each write, so it cannot hold one
# A reader holds the lock for an instant, to see whether the sweep is still going.
_LOCK_TRIES = 10
_LOCK_PAUSE_S = 0.02
_MOST_CELLS_READ = 10_000  # no sweep has nearly so many, so such a file is damaged


def find_sweep(path: Path) -> Path | None:
    """The sweep's folder, given it or one of its files."""
    path = path.expanduser()
    folder = path.parent if path.is_file() and path.name in (SWEEP, SUMMARY, REPORT) else path
    return folder if (folder / SWEEP).is_file() else None


def read_sweep(folder: Path) -> StoredSweep:
    stored = read_json(folder / SWEEP, StoredSweep, "a sweep")
    cells = math.prod(len(dimension.values) for dimension in stored.grid)
    if not stored.grid or not 0 < cells <= _MOST_CELLS_READ:
        raise damaged(folder / SWEEP, "its grid is empty or too large")
    return stored


def save_sweep(folder: Path, stored: StoredSweep) -> None:
    try:
        write_json(folder / SWEEP, stored)
    except OSError as error:
        raise disk_error(error, folder) from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        file = (folder / _LOCK).open("ab")
    except PermissionError:
        raise UsageError(f"Cannot write to {folder}: permission denied.", "Choose another --out.") from None
    except OSError as error:
        raise disk_error(error, folder) from None
    with file:
        if not _lock(file):
            raise taken(folder)
        yield


def _lock(file: BinaryIO) -> bool:
    for _ in range(_LOCK_TRIES):
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            time.sleep(_LOCK_PAUSE_S)
    return False


def is_going(folder: Path) -> bool:
    try:
        with (folder / _LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def set_aside(cell: Path) -> None:
    """An attempt that cannot be continued makes room for the next, and keeps its logs."""
    if cell.exists():
        names = (cell.with_name(f"{cell.name}-attempt-{number}") for number in count(1))
        try:
            cell.rename(next(name for name in names if not name.exists()))
        except OSError as error:
            raise disk_error(error, cell) from None


def remove_sweep(folder: Path, copies: Iterable[str], made_folder: bool) -> None:
    """Leave --out as it was, so that the corrected command can use it again. A refused cell has removed itself."""
    remove(folder, [SWEEP, SUMMARY, _LOCK, *copies, CELLS], made_folder)
