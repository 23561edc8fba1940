"""Write a file whole or not at all, and read one that loadgen wrote."""

import codecs
import os
from pathlib import Path
from typing import TypeVar

import msgspec

from loadgen.errors import Inconclusive, StopReason, UsageError
from loadgen.masking import Redactor
from loadgen.model.format import FORMAT

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format: object = None


def disk_error(error: OSError, folder: Path) -> Inconclusive:
    return Inconclusive(
        f"Cannot write to {folder}: {error.strerror}.",
        "Free some space or choose another --out. What was written is intact.",
        StopReason.DISK_FULL,
    )


def scrubbed(content: bytes, secrets: list[str]) -> bytes:
    """A request's body, exact but for the true keys in it."""
    return Redactor(secrets).in_request(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def write_atomically(path: Path, content: bytes | str) -> None:
    if isinstance(content, str):
        content = content.encode(errors="replace")
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def read_json(path: Path, kind: type[T], what: str) -> T:
    """`what` names the folder that should hold it: "a run"."""
    try:
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        _check_format(msgspec.json.decode(content, type=_Versioned).format, path, what)
        return msgspec.json.decode(content, type=kind)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", f"Give the folder of {what}.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise damaged(path, error) from None


def damaged(path: Path, why: object) -> UsageError:
    return UsageError(f"{path} is damaged: {why}.", "Copy the whole folder again from where it was made.")


def _check_format(version: object, path: Path, what: str) -> None:
    if type(version) is not int:
        raise UsageError(f"{path} was not written by loadgen.", f"Give the folder of {what}.")
    if version > FORMAT:
        raise UsageError(f"{path} has format {version}, newer than this loadgen.", "Upgrade loadgen.")
