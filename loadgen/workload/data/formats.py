"""Tell which format an entry is in, and read it as a row with its timing."""

from typing import Any

from loadgen.workload.data.body_rows import batch_row, body_row, is_body, wrapped_body
from loadgen.workload.data.clock import TraceClock
from loadgen.workload.data.columns import Role
from loadgen.workload.data.conversations import is_conversation
from loadgen.workload.data.fields import Fields, column_flag, is_blank, quoted
from loadgen.workload.data.plain_rows import add_output, plain_row
from loadgen.workload.data.reading import Reading
from loadgen.workload.data.row import BadRow, Form, Row, said
from loadgen.workload.data.timestamps import as_number
from loadgen.workload.data.timing import UNIT_S

_MAX_DELAY_S = 86_400.0  # a wild value must not hold up a run for ever


def read_row(entry: Any, reading: Reading, clock: TraceClock) -> Row:
    if isinstance(entry, BadRow):
        raise entry
    if isinstance(entry, str):
        return Row(said(entry))
    if not isinstance(entry, dict):
        raise BadRow("not a JSON object")
    fields = Fields(entry, reading.named)
    # These are taken first, so that no body is sent with them.
    time = _time(fields, reading, clock)
    delay = _delay(fields, reading)
    row = _request(fields, reading, clock)
    if time is not None:
        row.time = time
    if delay is not None:
        row.delay = delay
    row.origin = fields.origin()
    return row


def _request(fields: Fields, reading: Reading, clock: TraceClock) -> Row:
    if reading.table or Role.PROMPT in fields.named or Role.INPUT_TOKENS in fields.named:
        return plain_row(fields, reading)
    fields.take(fields.named.get(Role.OUTPUT_TOKENS))
    if key := wrapped_body(fields):
        row = batch_row(fields, key)
    elif (key := fields.key(Role.TURNS)) and _is_session(fields.peek(key)):
        row = _session_row(fields, key, reading, clock)
    elif is_body(fields):
        row = body_row(fields)
    else:
        return plain_row(fields, reading)
    if Role.OUTPUT_TOKENS in fields.named:
        add_output(row, fields, reading)
    return row


def _is_session(turns: Any) -> bool:
    return isinstance(turns, list) and bool(turns) and not is_conversation(turns)


def _session_row(fields: Fields, key: str, reading: Reading, clock: TraceClock) -> Row:
    """aiperf's and MT-Bench's conversations: each turn is a row of its own."""
    try:
        first, *later = [read_row(turn, reading, clock) for turn in fields.take_prompt(key)]
    except BadRow as error:
        if "--column" not in error.hint:
            raise
        # That flag names a row's keys, and not a turn's.
        hint = f'Keep each turn\'s words under "text", or send all turns as one prompt: {column_flag(Role.PROMPT, key)}'
        raise BadRow(f"in {quoted(key)}, {error}", hint) from None
    first.turns = [turn for turn in later if not turn.empty]
    fields.form = Form.TURNS
    fields.output = first.origin.output
    fields.measured = first.origin.measured
    fields.dropped = [f"{key}.{name}" for name in first.origin.unused]
    return first


def _time(fields: Fields, reading: Reading, clock: TraceClock) -> float | None:
    timing = reading.timing
    if timing.delays or not (timing.column in fields.entry or Role.TIMESTAMP in fields.roles or fields.named):
        return None
    stamp = fields.take(timing.column)
    if reading.table and stamp == "":
        raise BadRow("the timestamp is empty")
    if stamp is None or stamp == "":
        return None
    return clock.read(stamp, UNIT_S[timing.unit])


def _delay(fields: Fields, reading: Reading) -> float | None:
    keys = fields.roles.get(Role.DELAY)
    if not keys or is_blank(value := fields.take(keys[0])):
        return None
    delay = as_number(str(value))
    if delay is None:
        raise BadRow(f"the delay {value!r} is not a number")
    return min(max(0.0, delay * UNIT_S[reading.timing.unit_of_delay(keys[0])]), _MAX_DELAY_S)
