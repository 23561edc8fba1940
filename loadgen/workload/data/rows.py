"""One entry of any data format as a row."""

import json
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from loadgen.model import Api, Json
from loadgen.protocols import bodies
from loadgen.text import estimate_tokens
from loadgen.units import parse_tokens
from loadgen.workload.data.clock import Clock

_SPELLINGS = {
    "input": "contexttokens requesttokens inputlength inputlen inputtokens prompttokens promptlen isl",
    "output": "generatedtokens responsetokens outputlength outputlen outputtokens completiontokens maxtokens osl",
    "text": "prompt prompts text texts textinput",
    "time": "timestamp timestamps time arrivaltime",
    "time_ms": "timestampms timems",
    "blocks": "hashids",
    "ids": "inputids logits",
    "media": "image images audio audios video videos mediapaths",
}
_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
COLUMNS = ("input", "output", "text", "time", "time_ms")
_ROLES = {"human": "user", "user": "user", "system": "system"}
_LENGTH_LIMIT = 16 << 20
_ENDPOINTS: dict[str, Api] = {"/chat/completions": "chat", "/completions": "completions"}
# loadgen sets these itself, in the spelling that the server takes.
_OWN = {"stream", "streaming", "stream_options", "timestamp", *bodies.LIMITS}


class BadRow(ValueError):
    """An entry that cannot be read."""


@dataclass(slots=True)
class Row:
    """A request as a file states it: its text in `messages`, or only a length in `input_tokens`."""

    messages: list[Json] = field(default_factory=list)
    input_tokens: int = 0
    output_tokens: int | None = None
    blocks: list[Any] = field(default_factory=list)
    params: Json | None = None  # set where the row is a request body
    stream: bool | None = None
    api: Api | None = None
    time: float | None = None
    delay: float | None = None
    turns: list["Row"] = field(default_factory=list)
    from_ids: bool = False

    @property
    def empty(self) -> bool:
        """BurstGPT logs failed requests with no tokens, and ShareGPT has conversations with no question."""
        return self.output_tokens == 0 or not (self.messages or self.input_tokens)


@lru_cache(maxsize=1024)
def field_name(key: str) -> str:
    plain = re.sub(r"[^a-z0-9]", "", key.lower())
    return _NAMES.get(plain, plain)


def read_row(entry: Any, clock: Clock, table: bool) -> Row:
    if isinstance(entry, BadRow):
        raise entry
    if isinstance(entry, str):
        return Row(_said(entry))
    if not isinstance(entry, dict):
        raise BadRow("not a JSON object")
    fields = entry if table else {field_name(key): value for key, value in entry.items()}
    row = _plain(fields) if table else _structured(entry, fields, clock)
    if (stamp := fields.get("time_ms", fields.get("time"))) not in (None, ""):
        # JSON formats count milliseconds. BurstGPT counts seconds, and Azure writes dates.
        seconds = table and "time" in fields and "blocks" not in fields
        row.time = clock.read(
            stamp, 1.0 if seconds else 0.001, seconds and "logtype" not in fields and "model" not in fields
        )
    elif table and stamp == "":
        raise BadRow("the timestamp is empty")
    if fields.get("delay") not in (None, ""):
        row.delay = min(max(0.0, float(fields["delay"]) / 1000), 86_400.0)
    return row


def _structured(entry: Json, fields: Json, clock: Clock) -> Row:
    if isinstance(body := fields.get("body"), dict):
        url = str(fields.get("url") or "")
        api = next((api for path, api in _ENDPOINTS.items() if url.endswith(path)), None)
        if url.endswith("/responses"):
            return _body(_from_responses(body))
        if url and not api:
            raise BadRow(f"{url} is not a chat or completions endpoint, so loadgen cannot send it")
        return _body(body)
    if "conversations" in fields or "customid" in fields:
        if "customid" in fields and not bodies.api_of(entry):
            raise BadRow("a batch row needs a body")
        if "conversations" in fields:
            return _sharegpt(fields["conversations"] or [])
    if isinstance(turns := fields.get("turns"), list) and turns:
        first, *later = [read_row(turn, clock, table=False) for turn in turns]
        first.turns = [turn for turn in later if not turn.empty]
        return first
    marks = {"model", "parameters", "sampling_parameters", "temperature", "stream", *bodies.LIMITS}
    if "messages" in fields:
        return _body(
            {key: value for key, value in entry.items() if key.lower() != "messages"} | {"messages": fields["messages"]}
        )
    if bodies.api_of(entry) and marks & entry.keys() and not {"output_tokens", "output_length"} & entry.keys():
        return _body(entry)
    return _plain(fields)


def _plain(fields: Json) -> Row:
    if fields.get("media"):
        raise BadRow("images, audio and video are not supported")
    row = Row(output_tokens=_count(fields, "output"))
    text = fields.get("text")
    if isinstance(ids := fields.get("ids") or text, list) and ids and isinstance(ids[0], int):
        row.input_tokens, row.from_ids = len(ids), True
    elif text not in (None, ""):
        row.messages = _said(_joined(text))
    elif (tokens := _count(fields, "input")) is not None:
        blocks = fields.get("blocks") or []
        row.input_tokens, row.blocks = tokens, json.loads(blocks) if isinstance(blocks, str) else blocks
        if not isinstance(row.blocks, list):
            raise BadRow("hash_ids is not a list")
        row.blocks = [str(block).removesuffix(".0") for block in row.blocks]
        if fields.get("output") == "":
            raise BadRow("the output length is empty")
    elif text is None:
        raise BadRow("it has no prompt, messages, conversations or input length")
    return row


def _count(fields: Json, name: str) -> int | None:
    if (value := fields.get(name)) in (None, "") or (name == "output" and value == -1):
        return None
    if (tokens := parse_tokens(value)) > _LENGTH_LIMIT:
        raise BadRow(f"{tokens:,} tokens is not a believable length")
    return tokens


def _joined(text: Any) -> str:
    """aiperf's `texts` holds strings, or objects with `contents`."""
    if isinstance(text, list):
        return " ".join(map(_joined, text))
    if isinstance(text, dict):
        return _joined(text.get("contents") or text.get("content") or text.get("text") or "")
    return str(text)


def _said(text: str, role: str = "user") -> list[Json]:
    return [{"role": role, "content": text}] if text.strip() else []


def _sharegpt(turns: Any) -> Row:
    """The first question, with the length of the answer that it got."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRow("conversations is not a list of turns")
    system: list[Json] = []
    row = Row()
    for raw in turns:
        turn = {key.lower(): value for key, value in raw.items()}
        role = _ROLES.get(str(turn.get("from") or turn.get("role")).strip().lower())
        text = bodies.content_text(turn.get("value") or turn.get("content"))
        if role == "system":
            system = _said(text, role)
        elif role and not row.messages and text.strip():
            row.messages = system + _said(text)
        elif not role and row.messages:
            row.output_tokens = estimate_tokens(text) or None
            break
    return row


def _from_responses(body: Json) -> Json:
    given = body.get("input")
    said = _said(given) if isinstance(given, str) else given
    if not isinstance(said, list) or not all(isinstance(message, dict) for message in said):
        raise BadRow("the input is neither text nor a list of messages")
    messages = [{"role": m.get("role", "user"), "content": bodies.content_text(m.get("content"))} for m in said]
    kept = {key: body[key] for key in ("model", "temperature", "top_p") if key in body}
    system = _said(str(body.get("instructions") or ""), "system")
    return kept | {"messages": system + messages, "max_tokens": body.get("max_output_tokens")}


def _body(body: Json) -> Row:
    options = bodies.options(body)
    row = Row(api=bodies.api_of(body), params={k: v for k, v in options.items() if k not in _OWN})
    if not row.api:
        raise BadRow("the body has no messages, prompt or text_input")
    row.output_tokens = _count({"output": next(filter(None, map(options.get, bodies.LIMITS)), None)}, "output")
    row.stream = bodies.is_streamed(body) if {"stream", "streaming"} & options.keys() else None
    if row.api != "chat":
        stated = _plain({"text": body.get("prompt") or body.get("text_input") or ""})
        row.messages, row.input_tokens, row.from_ids = stated.messages, stated.input_tokens, stated.from_ids
        return row
    messages = body["messages"]
    if not isinstance(messages, list) or not all(isinstance(m, dict) and "role" in m for m in messages):
        raise BadRow("messages is not a list of objects with a role")
    row.messages = messages
    if len(messages) > 1 and messages[-1]["role"] == "assistant" and len(body) == 1:  # a training example
        row.messages, row.output_tokens = (messages[:-1], estimate_tokens(bodies.flatten(messages[-1:])) or None)
    return row
