"""Rows that state a prompt, token ids or only a length."""

import json
from typing import Any, TypeGuard

from loadgen.model.format import Json
from loadgen.units import parse_tokens
from loadgen.workload.data import columns
from loadgen.workload.data.row import BadRow, Row, said

BLANK = (None, "")  # an absent key, a null or an empty cell
_MAX_TOKENS = 16 << 20  # beyond any context window, so the column holds something else
_NO_LIMIT = -1  # as some data sets and servers spell it


def plain_row(fields: Json) -> Row:
    """`fields` has the names of `columns`."""
    if fields.get(columns.MEDIA):
        raise BadRow("images, audio and video are not supported")
    output_tokens = output_length(fields.get(columns.OUTPUT))
    text = fields.get(columns.TEXT)
    ids = fields.get(columns.IDS) or text  # a prompt can be given as ids, too
    if _is_token_ids(ids):
        return Row(input_tokens=len(ids), output_tokens=output_tokens, from_ids=True)
    if text not in BLANK:
        return Row(said(_joined(text)), output_tokens=output_tokens)
    if fields.get(columns.INPUT) not in BLANK:
        return _length_row(fields, output_tokens)
    if text is None:
        raise BadRow("it has no prompt, messages, conversations or input length")
    return Row(output_tokens=output_tokens)


def output_length(value: object) -> int | None:
    if value in BLANK or value == _NO_LIMIT:
        return None
    return _length(value)


def _length(value: object) -> int:
    tokens = parse_tokens(value)
    if tokens > _MAX_TOKENS:
        raise BadRow(f"{tokens:,} tokens is not a believable length")
    return tokens


def _length_row(fields: Json, output_tokens: int | None) -> Row:
    input_tokens = _length(fields[columns.INPUT])
    blocks = _block_ids(fields.get(columns.BLOCKS))
    if fields.get(columns.OUTPUT) == "":
        raise BadRow("the output length is empty")
    return Row(input_tokens=input_tokens, output_tokens=output_tokens, blocks=blocks)


def _block_ids(value: object) -> list[str]:
    if not value:
        return []
    if isinstance(value, str):  # a table's cell
        value = json.loads(value)
    if not isinstance(value, list):
        raise BadRow("hash_ids is not a list")
    return [str(block).removesuffix(".0") for block in value]  # data frames turn 7 into 7.0


def _is_token_ids(value: object) -> TypeGuard[list[int]]:
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], int)


def _joined(text: Any) -> str:
    """aiperf's `texts` holds strings, or objects with `contents`."""
    if isinstance(text, list):
        return " ".join(map(_joined, text))
    if not isinstance(text, dict):
        return str(text)
    for key in ("contents", "content", "text"):
        if text.get(key):
            return _joined(text[key])
    return ""
