"""Open a user's file as text, however it was saved."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from loadgen.errors import UsageError

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"PAR1": "a Parquet file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"BZh9": "a bzip2 archive",
    b"\xfd7zX": "an xz archive",
}
_GZIP_MAGIC = b"\x1f\x8b"
_HEAD_BYTES = 1024  # enough to tell the encoding
# In UTF-16, Latin text has a zero in every other byte. Far more zeros than that is binary data.
_UTF16_MIN_ZEROS = 1 / 3
_UTF16_MAX_ZEROS = 0.6


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 nearly always come from Windows' own encoding."""
    assert isinstance(error, UnicodeDecodeError)
    undecoded = error.object[error.start : error.end]
    return undecoded.decode("cp1252", "replace"), error.end


codecs.register_error("loadgen-cp1252", _as_windows)


def _encoding(head: bytes, path: Path) -> str:
    for bom, name in _BOMS:
        if head.startswith(bom):
            return name
    if _is_utf16(head, high_bytes=head[1::2]):
        return "utf-16-le"
    if _is_utf16(head, high_bytes=head[::2]):
        return "utf-16-be"
    _refuse_binary(head, path)
    return "utf-8-sig"


def _is_utf16(head: bytes, high_bytes: bytes) -> bool:
    """Some programs write UTF-16 with no byte-order mark, and then only its zeros show it."""
    if high_bytes.count(0) <= len(head) * _UTF16_MIN_ZEROS:
        return False
    return head.count(0) < len(head) * _UTF16_MAX_ZEROS


def _refuse_binary(head: bytes, path: Path) -> None:
    hint = "Save it as CSV, JSON, YAML or plain text."
    magic = head[:4]
    if magic in _NOT_TEXT:
        raise UsageError(f"{path} is {_NOT_TEXT[magic]}.", hint)
    if b"\0" in head.rstrip(b"\0"):  # zeros at the end are only padding
        raise UsageError(f"{path} is not a text file.", hint)


def _unzipped(file: io.BufferedReader) -> io.BufferedReader | gzip.GzipFile:
    if file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC):
        return gzip.GzipFile(fileobj=file)
    return file


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    """Takes gzip, a byte-order mark, UTF-16 and Windows-1252."""
    try:
        with path.open("rb") as file:
            binary = _unzipped(file)
            head = binary.peek(_HEAD_BYTES)[:_HEAD_BYTES]
            encoding = _encoding(head, path)
            with io.TextIOWrapper(cast(BinaryIO, binary), encoding, "loadgen-cp1252", newline) as text:
                yield text
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is a damaged gzip file: {error}", "Download or compress it again.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None


def read_text(path: Path, limit: int, newline: str | None = None) -> str:
    with open_text(path, newline) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise UsageError(f"{path} is larger than {limit >> 20} MB.", "A file of many requests goes to --data.")
    return text.lstrip("\ufeff")
