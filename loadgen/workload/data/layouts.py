"""Tell a file's layout from its content, since its name often misleads."""

import re
from collections.abc import Iterator
from enum import StrEnum
from itertools import islice
from pathlib import Path

from loadgen.errors import UsageError
from loadgen.workload.data.entries import COMMENT, PADDING, Entry, text_entries
from loadgen.workload.data.json_entries import json_entries, jsonl_entries
from loadgen.workload.data.table import DELIMITERS, header_in, table_entries
from loadgen.workload.textfile import open_text

_HEAD_LINES = 200  # enough to get past a preamble of comments
_HEAD_LINE_CHARS = 1 << 16  # one line can be a whole array
_JUDGED_LINES = 40  # enough for a title or a few broken rows to be outvoted
# When the first line is a broken object, this share of whole ones tells JSONL from pretty-printed JSON.
_JSONL_SHARE = 0.7
_JSONL_SHARE_AFTER_TITLE = 0.5  # when it is no object at all, the other choice is prose, and a majority will do
_NUMERIC_ROW_SHARE = 0.6  # most rows of a trace are numbers, and few prompts are
_NUMERIC_CELLS = 2  # a trace has at least an input and an output length

_ARRAY = re.compile(r'\[\s*[{"\]]')
_OBJECT = re.compile(r"""\s*\{\s*["'}\u201c]""")  # with wrong quotes too, to refuse it rather than send it as text
_NUMBER_CELL = re.compile(r'\s*"?[\d.]+"?\s*')
_WORD = re.compile("[a-z]{2}")


class Layout(StrEnum):
    TABLE = "table"
    JSONL = "jsonl"
    JSON = "json"
    TEXT = "text"


_READERS = {
    Layout.TABLE: table_entries,
    Layout.JSONL: jsonl_entries,
    Layout.JSON: json_entries,
    Layout.TEXT: text_entries,
}


def file_entries(path: Path, layout: Layout) -> Iterator[Entry]:
    with open_text(path) as file:
        yield from _READERS[layout](file)


def detect(path: Path) -> Layout:
    head = _head(path)
    if not any(head):
        raise UsageError(f"{path} is empty.", "Give a file with at least one request.")
    content = [line for line in head if line and not COMMENT.match(line)]
    lines = content[:_JUDGED_LINES]
    layout = _json_layout(lines)
    if layout:
        return layout
    if any(map(header_in, head[:_JUDGED_LINES])):  # a header may be written as a comment
        return Layout.TABLE
    _refuse_if_not_prompts(path, lines)
    return Layout.TEXT


def _head(path: Path) -> list[str]:
    with open_text(path) as file:
        lines = iter(lambda: file.readline(_HEAD_LINE_CHARS), "")
        return [line.strip(PADDING) for line in islice(lines, _HEAD_LINES)]


def _json_layout(lines: list[str]) -> Layout | None:
    """JSONL is preferred where it fits, because there a broken row costs only itself."""
    opening = "".join(lines[:2])  # pretty-printed, the first bracket has a line to itself
    if _ARRAY.match(opening):
        return Layout.JSON
    whole_objects = sum(map(_is_whole_object, lines))
    if _OBJECT.match(opening):
        if _is_whole_object(lines[0]) or whole_objects > len(lines) * _JSONL_SHARE:
            return Layout.JSONL
        return Layout.JSON
    if whole_objects > len(lines) * _JSONL_SHARE_AFTER_TITLE:
        return Layout.JSONL
    return None


def _is_whole_object(line: str) -> bool:
    return bool(_OBJECT.match(line)) and line.rstrip(",").endswith("}")


def _refuse_if_not_prompts(path: Path, lines: list[str]) -> None:
    """Any file can be read as a prompt on each line, so a mistake would silently test the wrong thing."""
    if "requests:" in lines:
        raise UsageError(f"{path} looks like a profile.", "Pass it with --profile.")
    if any(_looks_like_table(lines, delimiter) for delimiter in (*DELIMITERS, " ")):
        raise UsageError(
            f"{path} looks like a table, but no header row names its columns.",
            "Add one: input_tokens,output_tokens (and timestamp, to replay it), or prompt.",
        )


def _looks_like_table(lines: list[str], delimiter: str) -> bool:
    """Most lines hold numbers, and those all have the same width."""
    rows = [line.split(delimiter) for line in lines]
    widths = [len(cells) for cells in rows if _is_numeric(cells, delimiter)]
    data_rows = len(rows) - 1  # one may be a header that names nothing we know
    return len(set(widths)) == 1 and len(widths) >= _NUMERIC_ROW_SHARE * data_rows


def _is_numeric(cells: list[str], delimiter: str) -> bool:
    if delimiter == " " and _WORD.search("".join(cells)):  # a sentence with numbers in it
        return False
    numbers = [cell for cell in cells if _NUMBER_CELL.fullmatch(cell)]
    return len(numbers) >= _NUMERIC_CELLS
