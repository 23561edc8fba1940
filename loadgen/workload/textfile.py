"""Open a user's file as text, however it was saved."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO, cast

from loadgen.errors import UsageError

UTF_8 = "utf-8-sig"  # with or without a byte-order mark
# The common ones. Each rare one that is added takes short texts away from them.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1256", "koi8-r"),
    *("gb18030", "big5hkscs", "cp932", "euc_jis_2004", "cp949"),
)
_LEAST_CONFIDENCE = 0.1  # below it are a few accents in a short text, which is most often Windows-1252
_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_MAGIC = b"PK\x03\x04"
_SAVE_AS_TEXT = "Save it as CSV, JSON, YAML or plain text, in UTF-8."
_HEAD_BYTES = 1 << 20  # the first letter that is not ASCII may come late
_STRAY_BYTES = "loadgen-stray-bytes"


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    """A stray byte is nearly always pasted from a Windows program, and must not cost the file."""
    assert isinstance(error, UnicodeDecodeError)
    undecoded = error.object[error.start : error.end]
    return undecoded.decode("cp1252", "replace"), error.end


codecs.register_error(_STRAY_BYTES, _as_windows)


def _encoding(head: bytes, path: Path) -> str:
    """chardet is shown only the lines that tell: among many in ASCII, it overlooks them."""
    lines = [line for line in head.rstrip(b"\0").splitlines(keepends=True) if not line.isascii() or b"\0" in line]
    foreign = [line for line in lines if b"\0" in line or line.decode(errors="ignore").encode() != line]
    if len(foreign) <= len(lines) / 2:
        return UTF_8
    import chardet  # takes a fifth of a second with its models, which UTF-8 is spared

    sample = head if b"\0" in head else b"".join(foreign)  # UTF-16 cannot be cut at bytes
    found = chardet.detect(sample, max_bytes=len(sample), include_encodings=_ENCODINGS, no_match_encoding=None)
    if not found["encoding"]:
        raise UsageError(f"{path} is not a text file in any common encoding ({found['mime_type']}).", _SAVE_AS_TEXT)
    return found["encoding"] if found["confidence"] >= _LEAST_CONFIDENCE else "cp1252"


def _unzipped(file: io.BufferedReader, path: Path) -> io.BufferedReader:
    head = file.peek()
    if head.startswith(_ZIP_MAGIC):
        raise UsageError(f"{path} is a zip archive or a workbook.", _SAVE_AS_TEXT)
    if head.startswith(_GZIP_MAGIC):
        return io.BufferedReader(cast(io.RawIOBase, gzip.GzipFile(fileobj=file)), _HEAD_BYTES)
    return file


@contextmanager
def open_text(path: Path, newline: str | None = None, encoding: str | None = None) -> Iterator[TextIO]:
    """Takes gzip, and finds the encoding unless it is given."""
    try:
        with path.open("rb", _HEAD_BYTES) as file:
            binary = _unzipped(cast(io.BufferedReader, file), path)
            encoding = encoding or _encoding(binary.peek(), path)
            with io.TextIOWrapper(binary, encoding, _STRAY_BYTES, newline) as text:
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
