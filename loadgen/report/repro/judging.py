"""What the check in repro.py must know, which is only what the judged requests can bring about."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from loadgen.model.endpoint import Dialect
from loadgen.protocols.bodies import is_streamed, options
from loadgen.protocols.table import protocol_named
from loadgen.report.repro.calls import FACTS, Call, Calls
from loadgen.report.repro.literals import literal

_TYPES = {
    "object": "[dict]",
    "array": "[list]",
    "string": "[str]",
    "integer": "[int]",
    "number": "[int, float]",
    "boolean": "[bool]",
    "null": "[type(None)]",
}
_TOOL_SCHEMAS = ("parameters", "input_schema")
_LONGEST_FACT = 40  # characters that fit into a line of the check


class Keywords(NamedTuple):
    """Of JSON Schema. A property with a keyword's name counts too, which only costs a line."""

    used: set[str]
    types: dict[str, str]  # the source of Python's for each. Empty if one is unknown.
    type_lists: bool
    open_ended: bool  # additional properties have a schema
    bare: bool  # a part may be true, false or a list


class Judging(NamedTuple):
    facts: dict[str, str]  # the source of each
    carried: set[str]  # the facts that differ, and so go with each request
    schema: Any  # the one that all share, or None
    shapes: set[str]  # where a choice has its text: delta, message or text
    streamed: set[bool]
    several: bool  # choices
    tools: bool
    keywords: Keywords


def judging(calls: Calls, dialect: Dialect) -> Judging:
    protocol = protocol_named(dialect.api)
    case = [call for wave in calls.waves for call in wave]
    judged = [call for call in case if "watch" in call.extras] or case
    judged += [calls.reference] if calls.reference else []
    facts = {name: _source(name, judged, dialect) for name in FACTS if name in judged[0].extras}
    schemas = [call.extras.get("schema") for call in judged]
    tools = [call.body["tools"] for call in judged if call.body.get("tools")]
    return Judging(
        facts={name: source or f'request["{name}"]' for name, source in facts.items()},
        carried={name for name, source in facts.items() if not source},
        schema=schemas[0] if facts.get("schema") == "SCHEMA" else None,
        shapes={_shape(call) if protocol.is_usual else "delta" for call in judged},
        streamed={is_streamed(call.body) for call in judged},
        several=any(protocol.in_chat_terms(options(call.body)).get("n") not in (None, 1) for call in judged),
        tools=bool(tools),
        keywords=_keywords([schemas, [item for name, item in _fields(tools) if name in _TOOL_SCHEMAS]]),
    )


def _source(name: str, judged: list[Call], dialect: Dialect) -> str | None:
    """None if only the request itself can say."""
    values = {literal(call.extras[name]) for call in judged}
    if len(values) == 1 and name == "schema" and values != {"None"}:
        return "SCHEMA"
    if len(values) == 1 and len(value := values.pop()) <= _LONGEST_FACT:
        return value
    limit, force = dialect.limit_field, dialect.force_field
    if name == "forced" and force and all(_forced(call, limit, force) == call.extras[name] for call in judged):
        return f"body[{literal(limit)}] if body.get({literal(force)}) else 0"
    return None


def _forced(call: Call, limit: str, force: str) -> Any:
    return call.body.get(limit) if call.body.get(force) else 0


def _shape(call: Call) -> str:
    if "messages" not in call.body:
        return "text"
    return "delta" if is_streamed(call.body) else "message"


def _keywords(schemas: Any) -> Keywords:
    fields = list(_fields(schemas))
    given = [item for name, item in fields if name == "type" and not isinstance(item, dict)]
    names = [str(name) for item in given for name in (item if isinstance(item, list) else [item])]
    parts = [part for name, item in fields if name != "additionalProperties" for part in _parts(name, item)]
    return Keywords(
        used={name for name, _ in fields},
        types={name: _TYPES[name] for name in names} if set(names) <= set(_TYPES) else {},
        type_lists=any(isinstance(item, list) for item in given),
        open_ended=any(name == "additionalProperties" and isinstance(item, dict) for name, item in fields),
        bare=any(isinstance(part, bool | list) for part in parts) or any(isinstance(each, bool) for each in schemas[0]),
    )


def _parts(keyword: str, value: Any) -> list[Any]:
    """The schemas right under a keyword."""
    if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
        return list(value.values())
    if keyword in ("allOf", "anyOf", "oneOf") and isinstance(value, list):
        return value
    return [value] if keyword == "items" else []


def _fields(value: Any) -> Iterator[tuple[str, Any]]:
    """At any depth."""
    if isinstance(value, dict):
        yield from value.items()
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _fields(item)
