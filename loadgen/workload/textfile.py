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


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 nearly always come from Windows' own encoding."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("loadgen-cp1252", _as_windows)


def _encoding(head: bytes, path: Path) -> str:
    for bom, name in _BOMS:
        if head.startswith(bom):
            return name
    for name, zeros in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if head and zeros.count(0) > len(head) / 3 and head.count(0) < len(head) * 0.6:
            return name
    if (what := _NOT_TEXT.get(head[:4])) or b"\0" in head.rstrip(b"\0"):
        raise UsageError(f"{path} is {what or 'not a text file'}.", "Save it as CSV, JSON, YAML or plain text.")
    return "utf-8-sig"


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    """Takes gzip, a byte-order mark, UTF-16 and Windows-1252."""
    try:
        with path.open("rb") as file:
            binary = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            encoding = _encoding(binary.peek(1024)[:1024], path)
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
