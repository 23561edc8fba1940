"""Tell a file's layout from its content, and split it into numbered entries."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from loadgen.errors import UsageError
from loadgen.workload.data.rows import COLUMNS, BadRow, field_name
from loadgen.workload.textfile import open_text

ENTRY_LIMIT = 64 << 20
Entry = tuple[int, Any]  # a line number, and what stands there or a BadRow

_DELIMITERS = ",;\t|"
_OBJECT = re.compile(r"""\s*\{\s*["'}\u201c]""")
_COMMENT = re.compile(r"\s*(#|//|```)")
_BETWEEN = re.compile(r"(?:[\s,\[\]\x1a\0\ufeff]|(?:#|//|```)[^\n]*\n)*")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z][A-Z/0]+[!?]|#{3,})")
_BLANK = " \t\r\n\x1a\0\ufeff\u00a0\u200b"


def detect(path: Path) -> str:
    """table, jsonl, json or text."""
    with open_text(path) as file:
        head = [line.strip(_BLANK) for line in islice(iter(lambda: file.readline(1 << 16), ""), 200)]
    lines = [line for line in head if line and not _COMMENT.match(line)][:40]
    if not any(head):
        raise UsageError(f"{path} is empty.", "Give a file with at least one request.")
    if re.match(r'\[\s*[{"\]]', "".join(lines[:2])):
        return "json"
    whole = [line for line in lines if _OBJECT.match(line) and line.rstrip(",").endswith("}")]
    if lines and _OBJECT.match("".join(lines[:2])):
        return "jsonl" if lines[0] in whole or len(whole) > len(lines) * 0.7 else "json"
    if len(whole) > len(lines) / 2:
        return "jsonl"
    if any(_header(line) for line in head[:40]):
        return "table"
    if "requests:" in lines:
        raise UsageError(f"{path} looks like a profile.", "Pass it with --profile.")
    if _looks_like_table(lines):
        raise UsageError(
            f"{path} looks like a table, but no header row names its columns.",
            "Add one: input_tokens,output_tokens (and timestamp, to replay it), or prompt.",
        )
    return "text"


def entries(path: Path, layout: str) -> Iterator[Entry]:
    with open_text(path) as file:
        yield from {"table": _table, "jsonl": _jsonl, "json": _json, "text": _text}[layout](file)


def _header(line: str) -> tuple[str, list[str]] | None:
    """The delimiter and the column names, if this line names a prompt or its length."""
    options = []
    for delimiter in _DELIMITERS if len(line) < 4000 else ():
        cells = next(csv.reader([line.lstrip("#\ufeff")], delimiter=delimiter, skipinitialspace=True), [])
        names = [field_name(cell) for cell in cells]
        # A sentence can hold the word "text" between two commas; a header's other cells are short too.
        if {"input", "text"} & set(names) and all(len(cell.split()) <= 4 for cell in cells):
            options.append((delimiter, names))
    return max(options, key=lambda option: len(option[1]), default=None)


def _looks_like_table(lines: list[str]) -> bool:
    for delimiter in (*_DELIMITERS, " "):
        rows = [line.split(delimiter) for line in lines]
        numeric = [row for row in rows if sum(bool(re.fullmatch(r'\s*"?[\d.]+"?\s*', c)) for c in row) >= 2]
        if delimiter == " ":
            numeric = [row for row in numeric if not re.search("[a-z]{2}", "".join(row))]
        if len(numeric) >= max(1, 0.6 * (len(rows) - 1)) and len({len(row) for row in numeric}) == 1:
            return True
    return False


def _lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(ENTRY_LIMIT):
        if len(line) == ENTRY_LIMIT:
            raise UsageError(f"A line is longer than {ENTRY_LIMIT >> 20} MB.", "Put one request on each line.")
        yield line


def _table(file: TextIO) -> Iterator[Entry]:
    csv.field_size_limit(ENTRY_LIMIT)
    lines = _lines(file)
    offset, (delimiter, names) = next((n, h) for n, line in enumerate(lines, 1) if (h := _header(line.strip("\n"))))
    if twice := next((name for name in names if name in COLUMNS and names.count(name) > 1), None):
        yield offset, BadRow(f"two columns give the {twice}; remove one")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    needed = 1 + max(place for place, name in enumerate(names) if name in COLUMNS)
    line = offset + 1
    try:
        for raw in reader:
            cells = [cell.strip(_BLANK) for cell in raw]
            if not any(cells) or _is_decoration(cells, names):
                pass
            elif len(names) == 1:
                yield line, {names[0]: delimiter.join(raw).strip(_BLANK)}
            elif len(cells) < needed or any(cells[len(names) :]):
                yield line, BadRow(f"{len(cells)} cells under {len(names)} columns; quote cells with {delimiter!r}")
            else:
                yield line, dict(zip(names, cells, strict=False))
            line = offset + reader.line_num + 1
    except csv.Error as error:
        yield line, BadRow(str(error))


def _is_decoration(cells: list[str], names: list[str]) -> bool:
    """A comment, a repeated header, a rule or a row of totals."""
    first = cells[0]
    if first[:1].isdigit() or _SPREADSHEET_ERROR.fullmatch(first):
        return False
    if [field_name(cell[:80]) for cell in cells] == names:
        return True
    return names[0] != "text" and bool(
        re.match(r"#|```|-{3}|(grand )?totals?:?$|sum:?$", first or "".join(cells), re.I)
    )


def _jsonl(file: TextIO) -> Iterator[Entry]:
    for number, line in enumerate(_lines(file), 1):
        if (text := line.strip(_BLANK)) and not _COMMENT.match(text):
            try:
                yield from _unpack(number, json.loads(text.rstrip(","), strict=False))
            except (ValueError, RecursionError) as error:
                yield number, BadRow(f"not JSON ({getattr(error, 'msg', error)})")


def _json(file: TextIO) -> Iterator[Entry]:
    """An array or a run of values, one at a time: ShareGPT's one array is most of a gigabyte."""
    decode = json.JSONDecoder(strict=False).raw_decode
    text, at, line = "", 0, 1
    while True:
        gap = _BETWEEN.match(text, at)
        start = gap.end() if gap else at
        try:
            value, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            if len(text) - at < ENTRY_LIMIT and (more := file.read(max(1 << 20, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if text[start:].strip("`\n"):
                line += text.count("\n", at, getattr(error, "pos", start))
                yield line, BadRow(f"not JSON ({getattr(error, 'msg', error)}), so nothing after it can be read")
            return
        line += text.count("\n", at, start)
        yield from _unpack(line, value)
        line, at = line + text.count("\n", start, end), end


def _unpack(line: int, value: Any) -> Iterator[Entry]:
    """Some files wrap their list in an object, as TensorRT-LLM's `samples`."""
    if isinstance(value, dict) and not {"prompt", "text", "messages"} & value.keys():
        for key in ("samples", "data", "prompts"):
            if isinstance(value.get(key), list):
                return ((line, item) for item in value[key])
    return iter([(line, value)])


def _text(file: TextIO) -> Iterator[Entry]:
    for number, line in enumerate(_lines(file), 1):
        if text := line.strip(_BLANK):
            yield number, text
