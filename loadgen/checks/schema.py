"""An answer or a tool call that was to follow a JSON Schema, and does not."""

import json
import re
from functools import lru_cache
from typing import Any

from loadgen.checks.check import Answered
from loadgen.model.format import Json
from loadgen.protocols.answer import Choice
from loadgen.protocols.discovery import field, objects

_SCHEMAS_KEPT = 64
_ANY_JSON: Json = {}
_OPENING = re.compile(r'[\[{"\d-]|true|false|null')


def find(answered: Answered) -> str | None:
    """One that ran into its limit or a stop string is rightly unfinished, as long as it began as JSON."""
    options = answered.options
    schema = schema_wanted(options)
    if options.get("stop") or (schema is None and not options.get("tools")):
        return None
    for choice in answered.choices:
        problem = _in_opening(choice, schema) if choice.finish == "length" else _in_choice(choice, schema, options)
        if problem:
            return problem
    return None


def _in_opening(choice: Choice, schema: Any) -> str | None:
    """A grammar that was dropped leaves prose, which runs to the limit."""
    text = choice.text.decode(errors="replace").lstrip()
    if schema is None or not text or _OPENING.match(text):
        return None
    return f"not JSON: {text}"


def _in_choice(choice: Choice, schema: Any, options: Json) -> str | None:
    if not choice.calls:
        return None if schema is None else _problem(choice.text, schema)
    functions = [field(tool, "function") for tool in objects(options.get("tools"))]
    tools = {str(field(function, "name")): field(function, "parameters") for function in functions}
    for call in choice.calls.values():
        if call.name not in tools:
            return f"there is no tool named {call.name!r}"
        if problem := _problem(call.arguments or b"{}", tools[call.name] or _ANY_JSON):
            return problem
    return None


def schema_wanted(options: Json) -> Any:
    """None if the request does not ask for JSON."""
    form = options.get("response_format")
    if "json" in str(field(form, "type")):
        return field(field(form, "json_schema"), "schema") or field(form, "schema") or _ANY_JSON
    named = (options.get("guided_json"), options.get("json_schema"), field(options.get("structured_outputs"), "json"))
    return next((schema for schema in named if schema is not None), None)


def _problem(data: bytes | bytearray, schema: Any) -> str | None:
    text = data.decode(errors="replace")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return f"not JSON: {text}"
    try:
        error = next(_validator(schema if isinstance(schema, str) else json.dumps(schema)).iter_errors(value), None)
    except Exception:  # a schema that the library cannot follow says nothing against the answer
        return None
    return f"{error.message}: {text}" if error else None


@lru_cache(_SCHEMAS_KEPT)
def _validator(written: str) -> Any:
    # Imported here, since it takes a tenth of a second and most runs have no schema.
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    schema = json.loads(written)
    # An empty registry, so that no `$ref` is ever fetched.
    return validator_for(schema, Draft202012Validator)(schema, registry=Registry())
