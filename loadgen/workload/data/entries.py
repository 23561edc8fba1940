"""A file's numbered entries, and the lines that they are read from."""

import re
from collections.abc import Iterator
from typing import Any, TextIO

from msgspec import Struct

from loadgen.errors import UsageError

ENTRY_LIMIT = 64 << 20  # a file with no line breaks must not be read into memory whole
PADDING = " \t\r\n\x1a\0\ufeff\u00a0\u200b"  # white space, and the unseen marks that editors leave
COMMENT = re.compile(r"\s*(#|//|```)")


class Entry(Struct, frozen=True):
    number: int  # of the line on which it starts, or of the row in memory
    value: Any  # what stands there, or a BadRow


def bounded_lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(ENTRY_LIMIT):
        if len(line) == ENTRY_LIMIT:
            raise UsageError(f"A line is longer than {ENTRY_LIMIT >> 20} MB.", "Put one request on each line.")
        yield line


def text_entries(file: TextIO) -> Iterator[Entry]:
    """A prompt on each line."""
    for number, line in enumerate(bounded_lines(file), 1):
        text = line.strip(PADDING)
        if text:
            yield Entry(number, text)
