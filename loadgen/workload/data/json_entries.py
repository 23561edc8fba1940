"""The entries of JSON and JSONL files, and of rows that are held in memory."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from loadgen.workload.data.entries import COMMENT, ENTRY_LIMIT, PADDING, Entry, bounded_lines
from loadgen.workload.data.row import BadRow

_DECODER = json.JSONDecoder(strict=False)  # pasted prompts hold raw tabs and line breaks
_UNREADABLE = (ValueError, RecursionError)
_CHUNK = 1 << 20  # holds many entries, so that few are cut in two and decoded again
_BETWEEN_VALUES = re.compile(r"(?:[\s,\[\]\x1a\0\ufeff]|(?:#|//|```)[^\n]*\n)*")
_PROMPT_KEYS = {"prompt", "text", "messages", "conversations", "instruction", "question", "input"}
_LIST_KEYS = ("samples", "data", "prompts", "questions", "examples", "rows", "records", "items")


def jsonl_entries(file: TextIO) -> Iterator[Entry]:
    for number, line in enumerate(bounded_lines(file), 1):
        text = line.strip(PADDING)
        if text and not COMMENT.match(text):
            yield from _line_entries(number, text.rstrip(","))


def json_entries(file: TextIO) -> Iterator[Entry]:
    """An array or a run of values, one at a time: ShareGPT's one array is most of a gigabyte.

    The standard decoder reads each value. Streaming parsers such as ijson refuse the code fences, comments,
    stray commas and raw control characters of files that people have edited, and know no line numbers.
    """
    text = ""
    done = 0  # how much of `text` has been yielded
    line = 1  # the line at `done`
    while True:
        start = _next_value(text, done)
        try:
            value, end = _DECODER.raw_decode(text, start)
        except _UNREADABLE as error:
            # Only more text can tell a broken value from one that was cut off.
            more = _read_more(file, pending=len(text) - done)
            if more:
                text = text[done:] + more
                done = 0
                continue
            if text[start:].strip("`\n"):  # more than a closing fence
                line += text.count("\n", done, _position(error, start))
                yield Entry(line, BadRow(f"{_not_json(error)}, so nothing after it can be read"))
            return
        line += text.count("\n", done, start)
        yield from _unwrapped(line, value)
        line += text.count("\n", start, end)
        done = end


def _next_value(text: str, position: int) -> int:
    """Skips the outer brackets too, which is what makes an array a run of values."""
    gap = _BETWEEN_VALUES.match(text, position)
    assert gap  # it matches nothing, at worst
    return gap.end()


def _read_more(file: TextIO, pending: int) -> str:
    """Doubles what is pending, so that a huge value is decoded only a few times."""
    if pending >= ENTRY_LIMIT:
        return ""
    return file.read(max(_CHUNK, pending))


@dataclass(frozen=True)
class NotJson:
    """Stands for a row in memory that JSON cannot hold."""

    reason: str


HeldRow = str | NotJson


def hold(row: object) -> HeldRow:
    """As a line of JSONL: it then reads exactly as a file's would, and its owner can no longer change it."""
    try:
        return json.dumps(row)
    except (TypeError, *_UNREADABLE) as error:
        return NotJson(_not_json(error))


def held_entries(rows: Iterable[HeldRow]) -> Iterator[Entry]:
    for number, row in enumerate(rows, 1):
        if isinstance(row, NotJson):
            yield Entry(number, BadRow(row.reason))
        else:
            yield from _line_entries(number, row)


def _line_entries(number: int, text: str) -> list[Entry]:
    try:
        value = _DECODER.decode(text)
    except _UNREADABLE as error:
        return [Entry(number, BadRow(_not_json(error)))]
    return _unwrapped(number, value)


def _unwrapped(number: int, value: Any) -> list[Entry]:
    """Some files wrap their list in an object, as TensorRT-LLM's `samples`."""
    if isinstance(value, dict) and value.keys().isdisjoint(_PROMPT_KEYS):
        for key in _LIST_KEYS:
            if isinstance(value.get(key), list) and not _is_column(value, key):
                return [Entry(number, _unnumbered(item)) for item in value[key]]
    return [Entry(number, value)]


def _is_column(value: dict[str, Any], key: str) -> bool:
    """Its items are not whole rows: the rest of each, or the names of its cells, stand in another list."""
    items = value[key]
    if not items or isinstance(items[0], dict):
        return False
    others = [other for name, other in value.items() if name != key and isinstance(other, list)]
    return (key == "data" and "columns" in value) or any(len(other) == len(items) > 1 for other in others)


def _unnumbered(item: Any) -> Any:
    """Hugging Face's viewer gives each row beside its number."""
    return item.get("row") if isinstance(item, dict) and "row_idx" in item else item


def _not_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not JSON ({error.msg})"  # without its position, which is not the file's
    return f"not JSON ({error})"


def _position(error: Exception, value_start: int) -> int:
    if isinstance(error, json.JSONDecodeError):
        return error.pos
    return value_start
