"""A value that satisfies a JSON Schema. It knows the common keywords, and passes over the rest, such as `pattern`."""

import math
import random
from typing import Any

from loadgen.sim.language import VOCABULARY

Schema = dict[str, Any]

_FULL_DEPTH = 4  # below this, only what is required is written, so that a recursive schema ends
_NUMBER_SPAN = 100  # how far a number may lie from its only bound
_FORMATS = {
    "date": "2024-05-17",
    "date-time": "2024-05-17T09:30:00Z",
    "time": "09:30:00Z",
    "email": "friend@example.com",
    "uri": "https://example.com/",
    "uuid": "3e4666bf-d5e5-4aa7-b8ce-cefe41c7568a",
}
_TRIES_FOR_AN_ITEM = 50  # at one that the array does not hold yet


def example(schema: Schema, rng: random.Random) -> Any:
    return _Writer(schema, rng).value(schema, depth=0)


class _Writer:
    def __init__(self, root: Schema, rng: random.Random) -> None:
        self._root = root
        self._rng = rng

    def value(self, written: Schema | bool, depth: int) -> Any:
        schema = self._flatten(written, depth)
        if "const" in schema:
            return schema["const"]
        if "enum" in schema:
            return self._rng.choice(schema["enum"])
        match _type_of(schema):
            case "object":
                return self._object(schema, depth + 1)
            case "array":
                return self._array(schema, depth + 1)
            case "integer":
                return self._multiple(schema, schema.get("multipleOf", 1))
            case "number":
                return self._number(schema)
            case "boolean":
                return self._rng.choice((True, False))
            case "null":
                return None
            case _:
                return self._string(schema)

    def _flatten(self, schema: Schema | bool, depth: int) -> Schema:
        """One schema with no reference and no alternatives at its top."""
        if isinstance(schema, bool):
            return {}
        parts = list(schema.get("allOf", ()))
        if "$ref" in schema:
            parts.append(self._look_up(schema["$ref"]))
        if options := schema.get("anyOf") or schema.get("oneOf"):
            # The way out of a recursion, such as null, is usually written last.
            parts.append(options[0] if depth < _FULL_DEPTH else options[-1])
        for part in parts:
            schema = _merge(schema, self._flatten(part, depth))
        return schema

    def _look_up(self, reference: str) -> Schema:
        schema = self._root
        for name in reference.split("/")[1:]:
            schema = schema[name]
        return schema

    def _object(self, schema: Schema, depth: int) -> dict[str, Any]:
        properties = schema.get("properties", {})
        names = list(schema.get("required", ()))
        if depth < _FULL_DEPTH:
            names = list(dict.fromkeys([*properties, *names]))
        return {name: self.value(properties.get(name, {}), depth) for name in names}

    def _array(self, schema: Schema, depth: int) -> list[Any]:
        items = [self.value(item, depth) for item in schema.get("prefixItems", ())]
        wanted = schema.get("minItems", 0)
        if depth < _FULL_DEPTH:
            wanted = max(wanted, min(1, schema.get("maxItems", 1)))
        for _ in range(wanted * _TRIES_FOR_AN_ITEM):
            if len(items) >= wanted:
                break
            item = self.value(schema.get("items", {}), depth)
            if not (schema.get("uniqueItems") and item in items):
                items.append(item)
        return items

    def _string(self, schema: Schema) -> str:
        if schema.get("format") in _FORMATS:
            return _FORMATS[schema["format"]]
        text = self._rng.choice(VOCABULARY)
        while len(text) < schema.get("minLength", 0):
            text += f" {self._rng.choice(VOCABULARY)}"
        return text[: schema.get("maxLength")]

    def _number(self, schema: Schema) -> float:
        if "multipleOf" in schema:
            return self._multiple(schema, schema["multipleOf"])
        low, high = _bounds(schema)
        return (low + high) / 2

    def _multiple(self, schema: Schema, step: float) -> float:
        low, high = _bounds(schema)
        first = math.ceil(low / step)
        last = math.floor(high / step)
        if first * step == schema.get("exclusiveMinimum"):
            first += 1
        if last * step == schema.get("exclusiveMaximum"):
            last -= 1
        return self._rng.randint(first, last) * step


def _merge(one: Schema, other: Schema) -> Schema:
    merged = one | other
    if "properties" in merged:
        merged["properties"] = one.get("properties", {}) | other.get("properties", {})
    merged["required"] = [*one.get("required", ()), *other.get("required", ())]
    return merged


def _type_of(schema: Schema) -> str:
    named = schema.get("type")
    if isinstance(named, list):
        return str(named[0])
    if named:
        return str(named)
    if "properties" in schema or schema.get("required"):
        return "object"
    return "array" if "items" in schema else "string"


def _bounds(schema: Schema) -> tuple[float, float]:
    low = schema.get("exclusiveMinimum", schema.get("minimum"))
    high = schema.get("exclusiveMaximum", schema.get("maximum"))
    if low is None:
        low = 0 if high is None else high - _NUMBER_SPAN
    if high is None:
        high = low + _NUMBER_SPAN
    return low, high
