"""A sweep's folder: sweep.json, its lock, and a folder for each cell."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from loadgen.errors import UsageError
from loadgen.model.sweep import StoredSweep
from loadgen.store.folder import CELLS, REPORT, SUMMARY, SWEEP, damaged, disk_error, read_json, remove, write_json
from loadgen.store.journal import is_locked, taken, try_lock

_LOCK = ".lock"  # sweep.json is replaced at each write, so it cannot hold the lock
_MOST_CELLS_READ = 10_000  # no sweep has nearly so many, so such a file is damaged


def find_sweep(path: Path) -> Path | None:
    """Return the sweep's folder, given that folder or one of its files. Return None if it is not a sweep."""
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
        if not try_lock(file.fileno()):
            raise taken(folder)
        yield


def is_going(folder: Path) -> bool:
    return is_locked(folder / _LOCK)


def set_aside(cell: Path) -> None:
    """Rename the folder of an attempt that cannot be resumed. Its logs are kept, and the cell can start again."""
    if cell.exists():
        names = (cell.with_name(f"{cell.name}-attempt-{number}") for number in count(1))
        try:
            cell.rename(next(name for name in names if not name.exists()))
        except OSError as error:
            raise disk_error(error, cell) from None


def remove_sweep(folder: Path, copies: Iterable[str], made_folder: bool) -> None:
    """Remove a refused sweep's files, so that the corrected command can use the same --out."""
    remove(folder, [SWEEP, SUMMARY, _LOCK, *copies, CELLS], made_folder)
