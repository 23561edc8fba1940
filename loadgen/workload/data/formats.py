"""Tell which format an entry is in, and read it as a row with its timing."""

from typing import Any

from loadgen.model.format import Json
from loadgen.protocols.table import protocol_of
from loadgen.workload.data import columns
from loadgen.workload.data.body_rows import batch_row, body_row, looks_like_body
from loadgen.workload.data.clock import Clock
from loadgen.workload.data.plain_rows import BLANK, plain_row
from loadgen.workload.data.row import BadRow, Row, said
from loadgen.workload.data.sharegpt import sharegpt_row
from loadgen.workload.data.timestamps import MILLISECONDS, SECONDS, SECONDS_OR_DAYS, Scale

_MAX_DELAY_S = 86_400.0  # a wild value must not hold up a run for ever


def read_row(entry: Any, clock: Clock, table: bool) -> Row:
    """A table's entry already has the names of `columns` as its keys."""
    if isinstance(entry, BadRow):
        raise entry
    if isinstance(entry, str):
        return Row(said(entry))
    if not isinstance(entry, dict):
        raise BadRow("not a JSON object")
    if table:
        fields = entry
        row = plain_row(fields)
    else:
        fields = {columns.name_of(key): value for key, value in entry.items()}
        row = _json_row(entry, fields, clock)
    _add_timing(row, fields, clock, table)
    return row


def _json_row(entry: Json, fields: Json, clock: Clock) -> Row:
    """`entry` has the keys as they were written, which a body must keep. `fields` has them by name."""
    if isinstance(fields.get("body"), dict):
        url = str(fields.get("url") or "")
        return batch_row(url, fields["body"])
    if "customid" in fields and not protocol_of(entry):
        raise BadRow("a batch row needs a body")
    if "conversations" in fields:
        return sharegpt_row(fields["conversations"])
    turns = fields.get("turns")
    if turns and isinstance(turns, list):
        return _session_row(turns, clock)
    return _single_row(entry, fields)


def _session_row(turns: list[Any], clock: Clock) -> Row:
    """aiperf's conversations: each turn is a row of its own."""
    first, *later = [read_row(turn, clock, table=False) for turn in turns]
    first.turns = [turn for turn in later if not turn.empty]
    return first


def _single_row(entry: Json, fields: Json) -> Row:
    if "messages" in fields:
        body = {key: value for key, value in entry.items() if key.lower() != "messages"}
        body["messages"] = fields["messages"]
        return body_row(body)
    if looks_like_body(entry):
        return body_row(entry)
    return plain_row(fields)


def _add_timing(row: Row, fields: Json, clock: Clock, table: bool) -> None:
    stamp = fields.get(columns.TIME_MS, fields.get(columns.TIME))
    if stamp not in BLANK:
        row.time = clock.read(stamp, _scale(fields, table))
    elif table and stamp == "":
        raise BadRow("the timestamp is empty")
    delay_ms: Any = fields.get(columns.DELAY)
    if delay_ms not in BLANK:
        delay = max(0.0, float(delay_ms) / 1000)
        row.delay = min(delay, _MAX_DELAY_S)


def _scale(fields: Json, table: bool) -> Scale:
    """No file says what its timestamps count, so that is told from the data set that it resembles."""
    if not table or columns.TIME not in fields:
        return MILLISECONDS
    if columns.BLOCKS in fields:  # Mooncake, saved as a table
        return MILLISECONDS
    if "logtype" in fields or "model" in fields:  # BurstGPT
        return SECONDS
    return SECONDS_OR_DAYS  # Azure writes dates, which a spreadsheet may have turned into day numbers
