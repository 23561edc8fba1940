"""Rows that are request bodies, bare or in a batch."""

from typing import Any

from loadgen.model.format import Json
from loadgen.protocols import bodies
from loadgen.protocols.messages import content_text
from loadgen.protocols.table import protocol_of
from loadgen.text import either
from loadgen.workload.data.as_chat import chat_fields, chat_messages
from loadgen.workload.data.columns import Role, plain
from loadgen.workload.data.fields import Fields, is_blank
from loadgen.workload.data.plain_rows import output_length, prompt_row
from loadgen.workload.data.responses import responses_as_chat
from loadgen.workload.data.row import BadRow, Form, Row, said

_PROMPTS = ("messages", "prompt", "text_input", "input")
_ROUTES = ("/completions", "/responses", "/embeddings", "/messages")  # the chat route ends as the first
_BESIDE_INPUT = (Role.INSTRUCTION, Role.QUESTION, Role.TEXT, Role.CONTEXT, Role.INPUT_TOKENS)
_STREAM_FIELDS = {"stream", "streaming"}
# loadgen sets these itself, in the spelling that the server takes.
_OWN_FIELDS = {*_STREAM_FIELDS, "stream_options", *bodies.LIMITS}
# Only a request has these. A data set may note the `model`, `seed` or `user` of its rows.
_MARKS = {
    *_OWN_FIELDS,
    *("parameters", "sampling_parameters", "temperature", "top_p", "top_k", "min_p", "stop", "logprobs"),
    *("response_format", "tool_choice", "logit_bias", "ignore_eos", "min_tokens", "chat_template_kwargs"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "reasoning_effort", "continue_final_message"),
    *("stop_sequences", "n_probs", "cache_prompt", "repeat_penalty", "num_ctx", "keep_alive"),
}
_NESTS = ("options", "sampling_params")
_FIELDS = {*_MARKS, "model", "seed", "n", "user", "tools", "top_logprobs", "parallel_tool_calls", "system"}
# No server takes these, and a strict one refuses a request that has them.
_LABELS = {
    *("id", "idx", "index", "uuid", "customid", "sessionid", "conversationid", "questionid", "taskid", "promptid"),
    *("label", "labels", "source", "category", "dataset", "split", "tags", "topic", "score", "type"),
}


def wrapped_body(fields: Fields) -> str | None:
    """The key of the request in a row of a batch, or of a log."""
    key = fields.key(Role.BODY)
    body = _unlisted(fields.peek(key))
    if not isinstance(body, dict):
        return None
    return key if plain(str(key)) == "body" or _prompt_field(body) else None


def is_body(fields: Fields) -> bool:
    """A data set has a prompt too, and may have a key or two that a request has. But it keeps answers, or labels."""
    entry = fields.entry
    field = _prompt_field(entry)
    if not field or (field == "input" and not _is_whole_input(fields)):
        return False
    stated_lengths = [key for key in fields.roles.get(Role.OUTPUT_TOKENS, ()) if key not in bodies.LIMITS]
    if stated_lengths or Role.RESPONSE in fields.roles or Role.SOLUTION in fields.roles:
        return False
    if _ends_with_answer(entry[field]):  # a request may begin the answer, but then it says how to go on
        return any(not is_blank(entry.get(key)) for key in (*_OWN_FIELDS, "continue_final_message"))
    if _marks(entry):
        return True
    if field == "input":  # as a request for embeddings, it has only its text to give
        return "model" in entry and ("instructions" in entry or _has_roles(entry[field]))
    return (field == "messages" or "model" in entry) and not _unknown(entry, fields.used)


def _is_whole_input(fields: Fields) -> bool:
    """In a data set, `input` may be a length, or only a part of the prompt."""
    others = [key for role in _BESIDE_INPUT for key in fields.roles.get(role, ()) if key != "instructions"]
    return not others and isinstance(fields.entry["input"], str | list)


def batch_row(fields: Fields, key: str) -> Row:
    url = str(fields.take("url") or "").partition("?")[0].rstrip("/")
    if url and not url.endswith(_ROUTES):
        raise BadRow(f"{url} is not a route for chat, completions, responses or embeddings")
    fields.used.update(("method", "custom_id"))
    inner = Fields(_unlisted(fields.take_prompt(key)), {})
    if url.endswith("/embeddings") and "input" in inner.entry:
        row = prompt_row(inner, ["input"])
    else:
        row = body_row(inner, sure=True)
    fields.form = inner.form
    fields.sent = inner.sent
    fields.output = inner.output
    fields.dropped = [f"{key}.{name}" for name in inner.origin().unused]
    return row


def body_row(fields: Fields, sure: bool = False) -> Row:
    """`sure`: it stands where only a request can, so all of its keys are meant for the server."""
    field = _prompt_field(fields.entry)
    if not field:
        raise BadRow(f"the body has no {either(_PROMPTS)}")
    body = {key: value for key, value in fields.entry.items() if key not in fields.used and value is not None}
    images = body.pop("images", None)  # Ollama's, beside a prompt
    if field != "input":
        written = set(body)
        body, fields.dropped = chat_fields(body)
        fields.used.update(written - body.keys())
    labels = set() if sure else _labels(body | dict.fromkeys(_FIELDS.intersection(fields.entry)), fields.used)
    body = {key: value for key, value in body.items() if key not in labels}
    prompt = fields.take_prompt(field)
    body.pop(field, None)
    field = field.lower()
    if field == "input":
        translated = responses_as_chat(prompt, body)
        fields.used.update(translated.used)
        field, prompt, body = "messages", translated.messages, translated.options
    fields.used.update(body, ["images"])
    row = _prompt_of(field, prompt, body.pop("system", None), images)
    _add_options(row, fields, body)
    # A data set's row that only resembles a request gets the default length, rather than no limit.
    has_marks = field == "messages" or bool(_marks(body))
    row.is_body = sure or row.output_tokens is not None or (has_marks and not labels)
    fields.form = Form.BODY if row.is_body else Form.TEXT
    return row


def _prompt_of(field: str, prompt: Any, system: Any, images: Any) -> Row:
    """Anthropic and Ollama keep the system prompt apart."""
    if field != "messages":
        row = prompt_row(Fields({field: prompt}, {}), [field])
    elif _has_roles(prompt):
        row = Row(chat_messages(prompt))
    else:
        raise BadRow("messages is not a list of objects with a role")
    if row.messages and images:
        row.messages[-1:] = chat_messages([row.messages[-1] | {"images": images}])
        field = "messages"  # a bare prompt cannot carry them
    if row.messages:
        row.messages = said(content_text(system), "system") + row.messages
    protocol = protocol_of({field: prompt})
    row.api = protocol.name if protocol else None
    return row


def _add_options(row: Row, fields: Fields, body: Json) -> None:
    # perf_analyzer writes each value as a tensor.
    body = {key: _unlisted(value) if key in _OWN_FIELDS else value for key, value in body.items()}
    options = bodies.options(body)
    row.params = {key: value for key, value in options.items() if key not in _OWN_FIELDS}
    if not _STREAM_FIELDS.isdisjoint(options):
        row.stream = bodies.is_streamed(body)
    fields.output = next((name for name in bodies.LIMITS if options.get(name)), None)
    if fields.output:
        row.output_tokens = output_length(options[fields.output])
    fields.sent = list(row.params)


def _prompt_field(body: Json) -> str | None:
    """Not `protocol_of`: many a data set has a column that some protocol takes its prompt from."""
    for key, value in body.items():
        if key.lower() == "messages" and value is not None:
            return key
    return next((field for field in _PROMPTS if body.get(field) is not None), None)


def _marks(entry: Json) -> set[str]:
    """Ollama's stand under `options`, where a quiz keeps its choices."""
    nests = [name for name in _NESTS if isinstance(entry.get(name), dict) and not _MARKS.isdisjoint(entry[name])]
    return _MARKS.intersection(entry).union(nests)


def _unknown(entry: Json, used: set[str]) -> set[str]:
    return entry.keys() - _FIELDS - _marks(entry) - used - {_prompt_field(entry), "instructions"}


def _labels(entry: Json, used: set[str]) -> set[str]:
    """Among mostly known fields, an unknown one is a server's own. Otherwise it is a note on the row."""
    unknown = _unknown(entry, used)
    labels = {key for key in unknown if plain(key) in _LABELS}
    return labels if len(unknown - labels) < len(_FIELDS.intersection(entry)) else unknown


def _has_roles(messages: Any) -> bool:
    return isinstance(messages, list) and all(isinstance(message, dict) and "role" in message for message in messages)


def _ends_with_answer(messages: Any) -> bool:
    if not isinstance(messages, list) or not messages or not isinstance(messages[-1], dict):
        return False
    return messages[-1].get("role", "assistant" if "from" in messages[-1] else None) == "assistant"


def _unlisted(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
