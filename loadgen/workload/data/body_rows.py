"""Rows that are request bodies, bare or in an OpenAI batch."""

from typing import Any

from loadgen.model.format import Json
from loadgen.protocols import bodies
from loadgen.protocols.messages import content_text, flatten
from loadgen.protocols.table import protocol_of
from loadgen.text import either, estimate_tokens
from loadgen.workload.data import columns
from loadgen.workload.data.plain_rows import output_length, plain_row
from loadgen.workload.data.row import BadRow, Row, said

_STREAM_FIELDS = {"stream", "streaming"}
# loadgen sets these itself, in the spelling that the server takes.
_OWN_FIELDS = {*_STREAM_FIELDS, "stream_options", "timestamp", *bodies.LIMITS}
_BODY_MARKS = {"model", "parameters", "sampling_parameters", "temperature", "stream", *bodies.LIMITS}
_DATA_SET_MARKS = {"output_tokens", "output_length"}


def looks_like_body(entry: Json) -> bool:
    """Data sets have a `prompt` too, and their other keys must not be sent. So the other keys decide."""
    if _BODY_MARKS.isdisjoint(entry) or not _DATA_SET_MARKS.isdisjoint(entry):
        return False
    return bool(protocol_of(entry))


def batch_row(url: str, body: Json) -> Row:
    if url.endswith("/responses"):
        return body_row(_responses_as_chat(body))
    if url and not url.endswith("/completions"):  # the chat route ends so too
        raise BadRow(f"{url} is not a chat or completions endpoint, so loadgen cannot send it")
    return body_row(body)


def body_row(body: Json) -> Row:
    protocol = protocol_of(body)
    if not protocol:
        raise BadRow(f"the body has no {either(bodies.PROMPTS)}")
    options = bodies.options(body)
    limit = _output_limit(options)
    prompt = body[protocol.prompt_field]
    row = _chat_row(prompt, limit, alone=len(body) == 1) if protocol.has_roles else _prompt_row(prompt, limit)
    row.api = protocol.name
    row.params = {key: value for key, value in options.items() if key not in _OWN_FIELDS}
    if not _STREAM_FIELDS.isdisjoint(options):
        row.stream = bodies.is_streamed(body)
    return row


def _output_limit(options: Json) -> int | None:
    for name in bodies.LIMITS:
        if options.get(name):
            return output_length(options[name])
    return None


def _prompt_row(prompt: object, limit: int | None) -> Row:
    row = plain_row({columns.TEXT: prompt or ""})
    row.output_tokens = limit
    return row


def _chat_row(messages: object, limit: int | None, alone: bool) -> Row:
    if not isinstance(messages, list) or not all(map(_has_role, messages)):
        raise BadRow("messages is not a list of objects with a role")
    if alone and _is_training_example(messages):
        answer_tokens = estimate_tokens(flatten(messages[-1:]))
        return Row(messages[:-1], output_tokens=answer_tokens or None)
    return Row(messages, output_tokens=limit)


def _has_role(message: object) -> bool:
    return isinstance(message, dict) and "role" in message


def _is_training_example(messages: list[Json]) -> bool:
    """Fine-tuning files hold only messages, and end with the answer. Sent along, it would leave nothing to say."""
    return len(messages) > 1 and messages[-1]["role"] == "assistant"


def _responses_as_chat(body: Json) -> Json:
    instructions = str(body.get("instructions") or "")
    chat: Json = {key: body[key] for key in ("model", "temperature", "top_p") if key in body}
    chat["messages"] = said(instructions, "system") + _input_messages(body.get("input"))
    chat["max_tokens"] = body.get("max_output_tokens")
    return chat


def _input_messages(given: Any) -> list[Json]:
    if isinstance(given, str):
        return said(given)
    if not isinstance(given, list) or not all(isinstance(item, dict) for item in given):
        raise BadRow("the input is neither text nor a list of messages")
    return [{"role": item.get("role", "user"), "content": content_text(item.get("content"))} for item in given]
