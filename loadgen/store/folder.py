"""A run's folder, and the names in it."""

import errno
import os
import re
import shutil
from collections.abc import Collection
from datetime import datetime
from itertools import count
from pathlib import Path

from loadgen.errors import UsageError
from loadgen.store.files import disk_error

RUN = "run.json"
REQUESTS = "requests.jsonl"
EVENTS = "events.jsonl"
SUMMARY = "summary.json"
REPORT = "report.html"
SERVER_LOG = "server.log"
SWEEP = "sweep.json"
CELLS = "cells"
_OWN = (RUN, REQUESTS, EVENTS, SUMMARY, "incidents", "findings", "unconfirmed", REPORT, SWEEP)


def incident_name(number: int) -> str:
    return f"incidents/{number:03}"


def finding_name(number: int) -> str:
    return f"findings/{number:03}"


def unconfirmed_name(number: int) -> str:
    return f"unconfirmed/{number:03}"


def cell_name(number: int) -> str:
    return f"{CELLS}/{number:03}"


def incident_in(folder: Path, name: str | None) -> Path | None:
    """The name comes from a stored file, so it may lead nowhere else."""
    if name and re.fullmatch(r"(?:incidents|findings|unconfirmed)/\d+", name):
        return folder / name
    return None


def remove_failures_but(folder: Path, names: Collection[str]) -> None:
    """Of a hunt's. A link is never followed."""
    for path in (*folder.glob("findings/*"), *folder.glob("unconfirmed/*")):
        name = path.relative_to(folder).as_posix()
        if incident_in(folder, name) and name not in names and not path.parent.is_symlink():
            shutil.rmtree(path, ignore_errors=True)


def find_run(path: Path) -> Path:
    """The run's folder, given it or one of its files."""
    folder = path.parent if path.is_file() and path.name in _OWN else path
    if (folder / RUN).is_file():
        return folder
    if (folder / SWEEP).is_file():
        raise is_a_sweep(folder)
    newest = max(folder.glob(f"*/{RUN}"), key=os.path.getmtime, default=None)
    hint = f"The newest run in it is {newest.parent}." if newest else "Give a folder that loadgen wrote."
    raise UsageError(f"{path} holds no run.", hint)


def is_a_sweep(folder: Path) -> UsageError:
    return UsageError(f"{folder} is a sweep.", f"Give one of its cells, such as {folder / cell_name(1)}.")


def new_folder(out: str | None, label: str, resumable: bool = False) -> Path:
    """`out`, or a dated folder under runs/ whose name ends in `label`."""
    folder = Path(out or "runs").expanduser()
    if out and any(os.path.exists(folder / name) for name in _OWN):
        resume = f", or continue it with --resume {out}" if resumable else ""
        raise UsageError(f"{out} already holds a run.", f"Choose another --out{resume}.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return folder if out else _dated(folder, label)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise disk_error(error, folder) from None
        raise UsageError(f"Cannot make the folder {folder}: {error.strerror}.", "Choose another --out.") from None


def _dated(parent: Path, label: str) -> Path:
    stamp = f"{datetime.now():%Y-%m-%d_%H%M%S}-{label}"
    folder = parent / stamp
    later = count(2)
    while True:
        try:
            folder.mkdir()
            return folder
        except FileExistsError:  # another run began in the same second
            folder = parent / f"{stamp}-{next(later)}"


def remove_run(folder: Path, whole: bool) -> None:
    """So that a mended command can use the same --out. A folder that the user made keeps their files."""
    for name in (RUN, REQUESTS, EVENTS, SUMMARY):
        (folder / name).unlink(missing_ok=True)
    if whole:
        shutil.rmtree(folder, ignore_errors=True)
