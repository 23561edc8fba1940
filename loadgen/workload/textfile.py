"""Open a user's file as text, however it was saved."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO, cast

from loadgen.errors import UsageError

# The common ones. Each rare one that is added takes short texts away from them.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1256", "koi8-r"),
    *("gb18030", "big5hkscs", "cp932", "euc_jis_2004", "cp949"),
)
_LEAST_CONFIDENCE = 0.1  # below it, chardet takes a few Western accents for Windows-1250 or Windows-1251
_HEAD_BYTES = 1 << 20  # the first letter that is not ASCII may come late
_SAMPLE_BYTES = 2048  # a damaged character after these is reported, and does not change the guess
_LONG_ASCII = re.compile(rb"(?<=[ -~])[\t -~]{100,}")
_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_MAGIC = b"PK\x03\x04"
_SAVE_AS_UTF_8 = "Save it as CSV, JSON, YAML or plain text, in UTF-8."


@contextmanager
def open_text(path: Path, newline: str | None = None, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file, which may be gzipped. Its encoding is detected unless it is given."""
    try:
        with path.open("rb", _HEAD_BYTES) as file:
            binary = _unzipped(cast(io.BufferedReader, file), path)
            encoding = encoding or _detect_encoding(binary.peek(), path)
            with io.TextIOWrapper(binary, encoding, newline=newline) as text:
                yield text
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 10]
        raise UsageError(f"{path} is not valid {encoding} throughout: it holds {near!r}.", _SAVE_AS_UTF_8) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is a damaged gzip file: {error}", "Download or compress it again.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None


def read_text(path: Path, limit: int, newline: str | None = None) -> str:
    """Return a whole file's text. A file of more than `limit` characters is refused."""
    with open_text(path, newline) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise UsageError(f"{path} is larger than {limit >> 20} MB.", "A file of many requests goes to --data.")
    return text.lstrip("\ufeff")


def _unzipped(file: io.BufferedReader, path: Path) -> io.BufferedReader:
    head = file.peek()
    if head.startswith(_ZIP_MAGIC):
        raise UsageError(f"{path} is a zip archive or a workbook.", _SAVE_AS_UTF_8)
    if head.startswith(_GZIP_MAGIC):
        return io.BufferedReader(cast(io.RawIOBase, gzip.GzipFile(fileobj=file)), _HEAD_BYTES)
    return file


def _detect_encoding(head: bytes, path: Path) -> str:
    import chardet  # slow to import, and a built-in profile does not need it

    # ASCII says nothing about the encoding, and much of it would drown out the rest. UTF-16 cannot be cut like this.
    lines = b"".join(line for line in head.splitlines(keepends=True) if not line.isascii())
    sample = head if b"\0" in head.rstrip(b"\0") else _LONG_ASCII.sub(b" ", lines)
    found = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS, no_match_encoding=None)
    if not found["encoding"]:
        raise UsageError(f"{path} is not a text file in any common encoding ({found['mime_type']}).", _SAVE_AS_UTF_8)
    return found["encoding"] if not sample or found["confidence"] >= _LEAST_CONFIDENCE else "Windows-1252"
