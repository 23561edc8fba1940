"""A run's folder: the journal, which is the truth, and the files beside it."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from loadgen.errors import Inconclusive, UsageError
from loadgen.model import FORMAT, Json, Record

T = TypeVar("T")
RUN, REQUESTS, EVENTS, SUMMARY = "run.json", "requests.jsonl", "events.jsonl", "summary.json"
_RESERVE = ".reserve"  # given back when the disk fills, so that the summary still fits
_OWN = (RUN, REQUESTS, EVENTS, SUMMARY, "incidents", "report.html")


def disk_error(error: OSError, folder: Path) -> Inconclusive:
    return Inconclusive(
        f"Cannot write to {folder}: {error.strerror}.",
        "Free some space or choose another --out. What was written is intact.",
        reason="disk_full",
    )


def write_atomically(path: Path, content: bytes | str) -> None:
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def read_json(path: Path, what: str) -> Json:
    try:
        value = msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=dict)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", f"Give the folder of {what}.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}.", "Copy it again from where it was made.") from None
    if type(value.get("format")) is not int:
        raise UsageError(f"{path} was not written by loadgen.", f"Give the folder of {what}.")
    if value["format"] > FORMAT:
        raise UsageError(f"{path} has format {value['format']}, newer than this loadgen.", "Upgrade loadgen.")
    return value


def find_run(path: Path) -> Path:
    """The run's folder, given it or one of its files."""
    folder = path.parent if path.is_file() and path.name in _OWN else path
    if not (folder / RUN).is_file():
        newest = max(folder.glob(f"*/{RUN}"), key=lambda found: found.stat().st_mtime, default=None)
        hint = f"The newest run in it is {newest.parent}." if newest else "Give a folder that loadgen wrote."
        raise UsageError(f"{path} holds no run.", hint)
    return folder


def new_folder(out: str | None, command: str) -> Path:
    stamp = f"{datetime.now():%Y-%m-%d_%H%M%S}-{command}"
    folder = Path(out).expanduser() if out else Path("runs", stamp)
    if out and any(os.path.exists(folder / name) for name in _OWN):
        resume = f", or continue it with --resume {out}" if command in ("ramp", "soak") else ""
        raise UsageError(f"{out} already holds a run.", f"Choose another --out{resume}.")
    try:
        for number in count(2):
            with suppress(*(() if out else (FileExistsError,))):
                folder.mkdir(parents=True, exist_ok=bool(out))
                break
            if not folder.parent.is_dir():
                raise NotADirectoryError(20, "Not a directory")
            folder = Path("runs", f"{stamp}-{number}")
    except OSError as error:
        if error.errno in (28, 122):  # no space, over quota
            raise disk_error(error, folder) from None
        raise UsageError(f"Cannot make the folder {folder}: {error.strerror}.", "Choose another --out.") from None
    return folder


def is_running(folder: Path) -> bool:
    try:
        with (folder / EVENTS).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class Journal:
    """The one writer. Every line goes straight to the kernel, so a kill loses none."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._encode = msgspec.json.Encoder().encode
        try:
            self._events = os.open(folder / EVENTS, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            self._lock()
            self._requests = os.open(folder / REQUESTS, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        except PermissionError:
            raise UsageError(f"Cannot write to {folder}: permission denied.", "Choose another --out.") from None
        except OSError as error:
            raise disk_error(error, folder) from None
        for descriptor in (self._events, self._requests):
            _drop_torn_line(descriptor)
        with suppress(OSError):
            (folder / _RESERVE).write_bytes(bytes(128 << 10))

    def _lock(self) -> None:
        for _ in range(10):  # `loadgen report` holds it for an instant
            with suppress(BlockingIOError):
                return fcntl.flock(self._events, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.02)
        os.close(self._events)
        raise UsageError(f"Another loadgen is writing {self.folder}.", "Wait for it to end, or stop it first.")

    def record(self, record: Record) -> None:
        self._append(self._requests, record)

    def event(self, event: Json) -> None:
        self._append(self._events, event)

    def _append(self, descriptor: int, value: object) -> None:
        line = self._encode(value) + b"\n"
        try:
            while line:
                line = line[os.write(descriptor, line) :]
        except OSError as error:
            (self.folder / _RESERVE).unlink(missing_ok=True)
            _drop_torn_line(descriptor)
            raise disk_error(error, self.folder) from None

    def close(self) -> None:
        with suppress(OSError):
            (self.folder / _RESERVE).unlink(missing_ok=True)
        os.close(self._requests)
        os.close(self._events)


def _drop_torn_line(descriptor: int) -> None:
    with suppress(OSError):
        end = size = os.fstat(descriptor).st_size
        while end and b"\n" not in (block := os.pread(descriptor, min(end, 1 << 16), max(0, end - (1 << 16)))):
            end -= len(block)
        if (whole := end and end - len(block) + block.rindex(b"\n") + 1) < size:
            os.ftruncate(descriptor, whole)


def _read_lines(path: Path, kind: type[T], damaged: list[str] | None) -> Iterator[T]:
    decode, noted = msgspec.json.Decoder(kind).decode, False
    with suppress(FileNotFoundError), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                yield decode(line)
            except (msgspec.DecodeError, UnicodeError):
                # A last line with no end is a write that a kill cut short, or one still going on.
                if line.endswith(b"\n") and line.strip() and damaged is not None and not noted:
                    damaged.append(f"{path.name} is damaged, first at line {number}; such lines were left out.")
                    noted = True


def read_records(folder: Path, damaged: list[str] | None = None) -> Iterator[Record]:
    return _read_lines(folder / REQUESTS, Record, damaged)


def read_events(folder: Path, damaged: list[str] | None = None) -> Iterator[dict[str, Any]]:
    return _read_lines(folder / EVENTS, dict, damaged)
