"""Tell a file's layout from its content, since its name often misleads."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from pathlib import Path

from loadgen.errors import UsageError
from loadgen.workload.data.entries import COMMENT, ENTRY_LIMIT, PADDING, Entry, text_entries
from loadgen.workload.data.header import DELIMITERS, Header, find_header
from loadgen.workload.data.json_entries import json_entries, jsonl_entries
from loadgen.workload.data.parquet import is_parquet, parquet_entries
from loadgen.workload.data.table import table_entries
from loadgen.workload.textfile import UTF_8, open_text

_HEAD_LINES = 200  # enough to get past a preamble of comments
_HEAD_LINE_CHARS = 1 << 16  # one line can be a whole array
_JUDGED_LINES = 40  # enough for a title or a few broken rows to be outvoted
# When the first line is a broken object, this share of whole ones tells JSONL from pretty-printed JSON.
_JSONL_SHARE = 0.7
_JSONL_SHARE_AFTER_TITLE = 0.5  # when it is no object at all, the other choice is prose, and a majority will do
_NUMERIC_ROW_SHARE = 0.6  # most rows of a trace are numbers, and few prompts are
_NUMERIC_CELLS = 2  # a trace has at least an input and an output length

_TABLE_SUFFIXES = {".csv", ".tsv"}

_ARRAY = re.compile(r'\[\s*[{"\]]')
_OBJECT = re.compile(r"""\s*\{\s*["'}\u201c]""")  # with wrong quotes too, to refuse it rather than send it as text
_NUMBER_CELL = re.compile(r'\s*"?[\d.]+"?\s*')
_WORD = re.compile("[a-z]{2}")


class Syntax(StrEnum):
    TABLE = "a table"
    JSONL = "JSONL"
    JSON = "JSON"
    PARQUET = "Parquet"
    TEXT = "plain text"


@dataclass(frozen=True)
class Layout:
    syntax: Syntax
    encoding: str = UTF_8
    header: Header | None = None  # of a table


_READERS = {Syntax.JSONL: jsonl_entries, Syntax.JSON: json_entries, Syntax.TEXT: text_entries}


def file_entries(path: Path, layout: Layout) -> Iterator[Entry]:
    if layout.syntax is Syntax.PARQUET:
        yield from parquet_entries(path)
        return
    csv.field_size_limit(ENTRY_LIMIT)
    with open_text(path, encoding=layout.encoding) as file:
        yield from table_entries(file, layout.header) if layout.header else _READERS[layout.syntax](file)


def detect(path: Path, columns: Collection[str]) -> Layout:
    """`columns` are names that the user says it has."""
    if is_parquet(path):
        return Layout(Syntax.PARQUET)
    with open_text(path) as file:
        raw = list(islice(iter(lambda: file.readline(_HEAD_LINE_CHARS), ""), _HEAD_LINES))
        encoding = file.encoding
    head = [line.strip(PADDING) for line in raw]
    if not any(head):
        raise UsageError(f"{path} is empty.", "Give a file with at least one request.")
    lines = [line for line in head if line and not COMMENT.match(line)][:_JUDGED_LINES]
    if syntax := _json_syntax(lines):
        return Layout(syntax, encoding)
    csv.field_size_limit(ENTRY_LIMIT)
    named_as_table = not _TABLE_SUFFIXES.isdisjoint(suffix.lower() for suffix in path.suffixes)
    if header := find_header(_whole_lines(raw), columns, named_as_table):
        return Layout(Syntax.TABLE, encoding, header)
    _refuse_if_not_prompts(path, lines, named_as_table)
    return Layout(Syntax.TEXT, encoding)


def _whole_lines(pieces: list[str]) -> list[str]:
    return [line + "\n" for line in "".join(pieces).split("\n")]


def _json_syntax(lines: list[str]) -> Syntax | None:
    """JSONL is preferred where it fits, because there a broken row costs only itself."""
    opening = "".join(lines[:2])  # pretty-printed, the first bracket has a line to itself
    if _ARRAY.match(opening):
        return Syntax.JSON
    whole_objects = sum(map(_is_whole_object, lines))
    if _OBJECT.match(opening):
        if _is_whole_object(lines[0]) or whole_objects > len(lines) * _JSONL_SHARE:
            return Syntax.JSONL
        return Syntax.JSON
    if whole_objects > len(lines) * _JSONL_SHARE_AFTER_TITLE:
        return Syntax.JSONL
    return None


def _is_whole_object(line: str) -> bool:
    return bool(_OBJECT.match(line)) and line.rstrip(",").endswith("}")


def _refuse_if_not_prompts(path: Path, lines: list[str], named_as_table: bool) -> None:
    """Any file can be read as a prompt on each line, so a mistake would silently test the wrong thing."""
    if "requests:" in lines:
        raise UsageError(f"{path} looks like a profile.", "Pass it with --profile.")
    has_numbers = any(_looks_like_table(lines, delimiter) for delimiter in (*DELIMITERS, " "))
    if has_numbers or (named_as_table and any(_has_columns(lines, delimiter) for delimiter in DELIMITERS)):
        raise UsageError(
            f"{path} looks like a table, but no header row names its columns.",
            "Add one: input_tokens,output_tokens (and timestamp, to replay it), or prompt.",
        )


def _has_columns(lines: list[str], delimiter: str) -> bool:
    """Every line has as many cells. In a sentence, a space would follow the comma."""
    rows = list(csv.reader(lines, delimiter=delimiter))
    if len(rows) <= 1 or any(cell.startswith(" ") for row in rows for cell in row):
        return False
    return all(len(row) == len(rows[0]) > 1 for row in rows)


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
