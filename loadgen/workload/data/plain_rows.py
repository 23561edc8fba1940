"""The rows of data sets and traces: a prompt, a conversation, token ids or only a length, among other columns."""

import json
from typing import Any, TypeGuard

from loadgen.model.format import Json
from loadgen.text import estimate_tokens
from loadgen.units import parse_tokens
from loadgen.workload.data import conversations
from loadgen.workload.data.as_chat import as_chat_tool
from loadgen.workload.data.columns import Role, plain
from loadgen.workload.data.fields import Fields, ambiguous, is_blank, listed, parts_of, path_to, quoted
from loadgen.workload.data.reading import Reading
from loadgen.workload.data.row import BadRow, Form, Row, said
from loadgen.workload.data.texts import holds_media, text_in

_MAX_TOKENS = 16 << 20  # beyond any context window, so the column holds something else
_NO_LIMIT = (-1, "-1", -2)  # as some data sets and servers spell it
_TASK = (Role.INSTRUCTION, Role.CONTEXT, Role.QUESTION, Role.INPUT, Role.CHOICES)  # in the order that they are sent
_SHORTEST_REPEAT = 4  # tokens. A shorter text may be in another by chance.
_NAME_IT = "Name it with --column prompt=NAME, or its length with --column input_tokens=NAME."


def plain_row(fields: Fields, reading: Reading) -> Row:
    if Role.PROMPT in fields.named:
        row = _named_prompt(fields)
    elif Role.INPUT_TOKENS in fields.named:
        row = _length_row(fields, fields.named[Role.INPUT_TOKENS])
    else:
        row = _found_prompt(fields, reading)
    if row.messages:
        row.messages = _earlier_messages(fields, row.messages) + row.messages
    add_output(row, fields, reading)
    return row


def _named_prompt(fields: Fields) -> Row:
    keys = parts_of(fields.entry, fields.named[Role.PROMPT])
    if not any(path_to(fields.entry, key) for key in keys):
        raise BadRow(f"it has no {quoted(keys[0])}")
    return prompt_row(fields, keys)


def _found_prompt(fields: Fields, reading: Reading) -> Row:
    _refuse_media(fields)
    if key := _conversation_key(fields):
        return _conversation_row(fields, key)
    if (key := fields.key(Role.IDS)) and _is_token_ids(fields.peek(key)):
        return prompt_row(fields, [key])
    keys = _prompt_keys(fields)
    length = _length_key(fields, reading)
    if length and all(is_blank(fields.peek(key)) for key in keys):
        return _length_row(fields, length)
    if keys := keys or _vaguer_keys(fields):
        return prompt_row(fields, keys)
    raise BadRow(
        f"it has no prompt or input length that loadgen knows, only {listed(fields.entry) or 'gaps'}", _NAME_IT
    )


def _refuse_media(fields: Fields) -> None:
    for key in fields.roles.get(Role.MEDIA, ()):
        if fields.entry[key] and not is_blank(fields.entry[key]):
            raise holds_media(key)


def _conversation_key(fields: Fields) -> str | None:
    """A column of that name may also hold an id, or a count."""
    key = fields.key(Role.CONVERSATION)
    value = fields.peek(key)
    if isinstance(value, list) or conversations.is_spelt_list(value):
        return key
    key = fields.key(Role.TURNS)
    return key if conversations.is_conversation(fields.peek(key)) else None


def _prompt_keys(fields: Fields) -> list[str]:
    if prompt := fields.key(Role.PROMPT):
        if not is_blank(fields.peek(prompt)) or Role.TEXT not in fields.roles:
            return [prompt]
    task = fields.key(Role.INSTRUCTION) or fields.key(Role.QUESTION)
    text = fields.key(Role.TEXT)
    if not task:
        return [text] if text else []
    # Beside a task and its answer, `text` is the two written out for training.
    has_answer = Role.RESPONSE in fields.roles or Role.SOLUTION in fields.roles
    if text and not has_answer:
        raise ambiguous(Role.PROMPT, [task, text])
    return _task_keys(fields)


def _task_keys(fields: Fields) -> list[str]:
    return [key for key in _keys_of(fields, *_TASK) if not _is_in_input(fields, key)]


def _is_in_input(fields: Fields, key: str) -> bool:
    """`input` may be the whole prompt, written out from the other columns."""
    whole_key = fields.key(Role.INPUT)
    whole = fields.peek(whole_key)
    part = fields.peek(key)
    if key == whole_key or not (isinstance(whole, str) and isinstance(part, str)):
        return False
    return " ".join(part.split()) in " ".join(whole.split()) and estimate_tokens(part) >= _SHORTEST_REPEAT


def _vaguer_keys(fields: Fields) -> list[str]:
    if fields.key(Role.INPUT):
        return _task_keys(fields)
    return _keys_of(fields, Role.CONVERSATION) or _keys_of(fields, Role.DOCUMENT)


def _keys_of(fields: Fields, *roles: Role) -> list[str]:
    return [key for role in roles if (key := fields.key(role))]


def _length_key(fields: Fields, reading: Reading) -> str | None:
    key = fields.key(Role.INPUT_TOKENS)
    if not key and fields.key(Role.INPUT) in reading.counts:
        key = fields.key(Role.INPUT)
    return key if key and (not is_blank(fields.peek(key)) or not _prompt_keys(fields)) else None


def prompt_row(fields: Fields, keys: list[str]) -> Row:
    if len(keys) == 1:
        value = conversations.in_cell(fields.peek(keys[0]))
        if conversations.is_conversation(value):
            return _conversation_row(fields, keys[0])
        if _is_token_ids(value):
            fields.form = Form.IDS
            return Row(input_tokens=len(fields.take_prompt(keys[0])))
    between = " " if len(keys) == 1 else "\n"  # beside a question, a list holds its choices
    texts = [text_in(key, fields.take_prompt(key), between) for key in keys]
    return Row(said("\n\n".join(text for text in texts if text.strip())))


def _conversation_row(fields: Fields, key: str) -> Row:
    turns = conversations.in_cell(fields.take_prompt(key))
    messages = conversations.as_messages(turns)
    if plain(key) == "conversations":
        exchange = conversations.first_question(messages)
        fields.form = Form.FIRST_QUESTION
    else:
        exchange = conversations.up_to_answer(messages)
        fields.form = Form.MESSAGES if exchange.answer is None else Form.EXAMPLE
    row = Row(exchange.messages if any(message["content"] for message in exchange.messages) else [])
    if exchange.answer is not None:
        row.output_tokens = estimate_tokens(exchange.answer) or None
        fields.output = key
        fields.measured = True
    tools = conversations.in_cell(fields.entry.get("tools"))
    if isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools):
        row.params = {"tools": list(map(as_chat_tool, tools))}
        fields.sent.append("tools")
        fields.used.add("tools")
    return row


def _earlier_messages(fields: Fields, messages: list[Json]) -> list[Json]:
    earlier: list[Json] = []
    key = fields.key(Role.SYSTEM)
    if key and key not in fields.used and messages[0]["role"] != "system":
        is_sent_already = fields.key(Role.INPUT) in fields.prompt and _is_in_input(fields, key)
        if not is_sent_already:
            earlier += said(text_in(key, fields.take_prompt(key)), "system")
    key = fields.key(Role.HISTORY)
    if key and key not in fields.used and isinstance(fields.peek(key), list):
        history = conversations.from_history(fields.peek(key))
        if history or not fields.peek(key):  # otherwise it is listed as not used
            fields.take_prompt(key)
        earlier += history
    return earlier


def _length_row(fields: Fields, key: str) -> Row:
    fields.form = Form.LENGTH
    length = fields.take_prompt(key)
    if is_blank(length):
        raise BadRow(f"{quoted(key)} is empty")
    return Row(input_tokens=_length(length), blocks=_block_ids(fields))


def _block_ids(fields: Fields) -> list[str]:
    key = fields.key(Role.BLOCKS)
    value = fields.take_prompt(key) if key else None
    if not value:
        return []
    if isinstance(value, str):  # a table's cell
        value = json.loads(value)
    if not isinstance(value, list):
        raise BadRow("hash_ids is not a list")
    return [str(block).removesuffix(".0") for block in value]  # data frames turn 7 into 7.0


def add_output(row: Row, fields: Fields, reading: Reading) -> None:
    """A stated length comes before that of an answer."""
    key = fields.key(Role.OUTPUT_TOKENS)
    if key:
        is_number = Role.OUTPUT_TOKENS not in fields.named or key in reading.counts
    elif row.output_tokens is None and (key := fields.key(Role.RESPONSE)):
        is_number = key in reading.counts and plain(key) == "output" and not _is_task(fields)
    else:
        return
    value = fields.take(key)
    if value == "" and fields.form is Form.LENGTH:
        raise BadRow("the output length is empty")
    tokens = output_length(value) if is_number else _answer_length(key, value)
    if tokens is not None:
        row.output_tokens = tokens
        fields.output = key
        fields.measured = not is_number


def _is_task(fields: Fields) -> bool:
    """Its `output` is the answer, even if that is a number."""
    return fields.form is Form.TEXT and any(key in fields.prompt for key in _keys_of(fields, *_TASK))


def _answer_length(key: str, answer: Any) -> int | None:
    if _is_token_ids(answer):
        return len(answer)
    if conversations.is_conversation(answer):  # a preferred answer often comes with its question
        answer = answer[-1]
    return estimate_tokens(text_in(key, answer)) or None


def output_length(value: object) -> int | None:
    if is_blank(value) or value in _NO_LIMIT:
        return None
    return _length(value)


def _length(value: object) -> int:
    tokens = parse_tokens(value)
    if tokens > _MAX_TOKENS:
        raise BadRow(f"{tokens:,} tokens is not a believable length")
    return tokens


def _is_token_ids(value: object) -> TypeGuard[list[int]]:
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], int)
