"""Conversations as data sets keep them: as messages, as ShareGPT's turns, or as pairs."""

import ast
import json
import unicodedata
from typing import Any, NamedTuple

from loadgen.model.format import Json
from loadgen.protocols.messages import content_text, flatten
from loadgen.text import either
from loadgen.workload.data.as_chat import chat_messages
from loadgen.workload.data.columns import plain
from loadgen.workload.data.row import BadRow, said
from loadgen.workload.data.texts import text_in

_ROLES = {
    **dict.fromkeys(("human", "user", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "bing", "bard", "ai", "functioncall"), "assistant"),
    "observation": "user",  # a tool's result, with no id that would tie it to a call
}
_CHAT_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_MESSAGE_KEYS = ("name", "tool_calls", "tool_call_id", "function_call", "images")  # any other is a label


class Turn(NamedTuple):
    messages: list[Json]
    answer: str | None = None


def in_cell(value: Any) -> Any:
    """The list of objects that a table's cell spells, in JSON or as pandas writes it. Any other value as it is."""
    if is_spelt_list(value):
        for parse in (json.loads, _from_python):
            try:
                return parse(value)
            except (ValueError, TypeError, SyntaxError, MemoryError):
                continue
    return value


def is_spelt_list(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("[{")


def _from_python(text: str) -> Any:
    """Only what JSON can hold. numpy puts a line break, and no comma, between the items."""
    return json.loads(json.dumps(ast.literal_eval(text.replace("}\n {", "}, {"))))


def is_conversation(value: Any) -> bool:
    """aiperf's turns may have a role too, beside a `text`."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    keys = {key.lower() for key in value[0]}
    return bool(keys & {"role", "from"}) and bool(keys & {"content", "value"})


def as_messages(turns: Any) -> list[Json]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRow("the conversation is not a list of objects with a role")
    return chat_messages(list(map(_as_message, turns)))


def _as_message(turn: Json) -> Json:
    """Copies of a data set differ: some have `from` and `value`, and others `role` and `content`."""
    fields = {key.lower(): value for key, value in turn.items()}
    speaker = plain(unicodedata.normalize("NFKC", str(fields.get("from") or fields.get("role") or "")))
    if not speaker:
        raise BadRow("the conversation is not a list of objects with a role")
    content = fields.get("value") or fields.get("content") or fields.get("text") or ""
    if isinstance(content, dict):
        content = text_in("content", content)
    message = {"role": _ROLES.get(speaker, speaker), "content": content}
    return message | {key: fields[key] for key in _MESSAGE_KEYS if fields.get(key)}


def up_to_answer(messages: list[Json]) -> Turn:
    """An example ends with its answer. Sent along, that would leave nothing to say."""
    for message in messages:
        if message["role"] not in _CHAT_ROLES:  # the server would refuse it, and be blamed
            raise BadRow(f"the role {message['role']!r} is not {either(_CHAT_ROLES)}")
    asked = list(messages)
    while asked and asked[-1]["role"] == "assistant":
        asked.pop()
    if len(asked) == len(messages):
        return Turn(messages)
    return Turn(asked, flatten(messages[len(asked) :]))


def first_question(messages: list[Json]) -> Turn:
    """As other load testers read ShareGPT, so that their figures compare."""
    system: list[Json] = []
    asked: list[Json] = []
    for message in messages:
        text = content_text(message["content"])
        if message["role"] == "system":
            system = said(text, "system")
        elif message["role"] == "user":
            if not asked and text.strip():
                asked = system + said(text)
        elif asked:
            return Turn(asked, text)
    return Turn(asked)


def from_history(history: list[Any]) -> list[Json]:
    """LLaMA-Factory's earlier turns are pairs of a question and its answer."""
    if is_conversation(history):
        return as_messages(history)
    if not all(isinstance(pair, list) for pair in history):
        return []
    return [
        message
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=False)
        for message in said(text_in("history", text), role)
    ]
