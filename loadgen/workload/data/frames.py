"""JSON that holds a whole table in one object, as data frames write it."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from loadgen.model.format import Json
from loadgen.workload.data.columns import PROMPT_ROLES, Role, role_of
from loadgen.workload.data.conversations import is_conversation
from loadgen.workload.data.entries import Entry
from loadgen.workload.data.fields import quoted
from loadgen.workload.data.row import BadRow

_SHARED_LISTS = ("stop", "tools")  # of a request with several prompts


def unframed(entries: Iterator[Entry]) -> Iterator[Entry]:
    """Only a file's sole object can be a table. Among others it is a row, whose lists are parts of one prompt."""
    first = next(entries, None)
    if first is None:
        return
    rows = _rows(first.value) if isinstance(first.value, dict) else None
    if rows is None:
        yield from chain([first], entries)
    elif second := next(entries, None):
        yield from chain([first, second], entries)
    else:
        yield from (Entry(first.number, row) for row in rows)


def _rows(frame: Json) -> list[Any] | None:
    """None if it is no table."""
    if _is_split(frame):
        return [dict(zip(frame["columns"], row, strict=False)) for row in frame["data"]]
    if frame and all(isinstance(value, dict) for value in frame.values()):
        return _indexed_rows(frame)
    return _listed_rows(frame) if _has_columns(frame) else None


def _is_split(frame: Json) -> bool:
    """pandas' orient="split"."""
    names, rows = frame.get("columns"), frame.get("data")
    if not isinstance(names, list) or not isinstance(rows, list):
        return False
    return all(isinstance(name, str) for name in names) and all(isinstance(row, list) for row in rows)


def _indexed_rows(frame: Json) -> list[Any] | None:
    """pandas' default has each column's values under the rows' names, and orient="index" is the other way round."""
    if all(map(str.isdigit, frame)):
        return list(frame.values())
    index = dict.fromkeys(name for column in frame.values() for name in column)
    is_aligned = len(frame) > 1 and all(column.keys() == index.keys() for column in frame.values())
    has_prompts = any(role_of(key) in PROMPT_ROLES for key in frame)
    if all(map(str.isdigit, index)) or (is_aligned and has_prompts):
        return [{key: column.get(name) for key, column in frame.items()} for name in index]
    return None


def _has_columns(frame: Json) -> bool:
    if any(_is_one_prompt(key, value) for key, value in frame.items()):
        return False
    prompts = [value for key, value in frame.items() if role_of(key) in PROMPT_ROLES]
    columns = prompts or list(frame.values())
    return bool(columns) and all(isinstance(column, list) and len(column) > 1 for column in columns)


def _is_one_prompt(key: str, value: Any) -> bool:
    """Messages, turns and token ids are lists in a single row too."""
    if not isinstance(value, list) or not value or isinstance(value[0], list):
        return False
    role = role_of(key)
    if role in (Role.PROMPT, Role.IDS) and isinstance(value[0], int):
        return True
    if isinstance(value[0], dict) and (role is Role.CONVERSATION or value[0].keys() & {"role", "type"}):
        return True
    return role is Role.TURNS or is_conversation(value)


def _listed_rows(frame: Json) -> list[Any]:
    """What is no list holds for every row."""
    columns = {key: value for key, value in frame.items() if isinstance(value, list)}
    if len(columns) < len(frame):
        columns = {key: value for key, value in columns.items() if key not in _SHARED_LISTS}
    first, *others = columns
    for other in others:
        if len(columns[other]) != len(columns[first]):
            problem = f"the columns {quoted(first)} and {quoted(other)} differ in length"
            return [BadRow(problem, "Give each column a value for every row, or put one request on each line.")]
    return [frame | dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
