"""The profile schema."""

import re
from functools import partial
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)

from loadgen.units import parse_count, parse_tokens
from loadgen.workload.lengths import FORMS, Length, parse_length

_NUMBER = {"type": ["integer", "string"]}
_LENGTH_SCHEMA = {
    "description": FORMS,
    "anyOf": [
        _NUMBER,
        {"type": "array", "items": _NUMBER, "minItems": 1, "maxItems": 2},
        {
            "type": "object",
            "properties": {"median": _NUMBER, "p99": _NUMBER},
            "required": ["median", "p99"],
            "additionalProperties": False,
        },
    ],
}


def _fraction(value: object) -> object:
    if isinstance(value, str) and (found := re.fullmatch(r"\s*(\d+(?:\.\d+|,\d{1,2})?)\s*(%?)\s*", value)):
        return float(found[1].replace(",", ".")) / (100 if found[2] else 1)
    return value


_Stored = PlainSerializer(Length.stored)
Tokens = Annotated[Length, PlainValidator(parse_length), _Stored, WithJsonSchema(_LENGTH_SCHEMA)]
TokensOrNone = Annotated[
    Length, PlainValidator(partial(parse_length, least=0)), _Stored, WithJsonSchema(_LENGTH_SCHEMA)
]
Window = Annotated[int, Field(ge=32), BeforeValidator(parse_tokens), WithJsonSchema(_NUMBER)]
Count = Annotated[int, Field(ge=1), BeforeValidator(lambda value: parse_count(value)), WithJsonSchema(_NUMBER)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_fraction)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)


class SharedPrefix(Strict):
    tokens: Tokens = Field(description="Length of the shared opening. It counts towards input_tokens.")
    pool: Count = Field(1, description="How many different prefixes there are.")


class Cancel(Strict):
    share: Fraction = Field(1.0, description="Share of requests that hang up.")
    after_tokens: TokensOrNone = Field(Length(0, 50), description="0 hangs up before the first token.")


class Kind(Strict):
    name: str = Field("", description="Results are broken down by it.")
    weight: Annotated[float, Field(ge=0), BeforeValidator(_fraction)] = Field(
        1, description="How often this kind is drawn, relative to the others."
    )
    input_tokens: Tokens = Field(description="Prompt length, chat template included.")
    output_tokens: Tokens = Field(description="Answer length, clipped to the window less the input.")
    params: dict[str, JsonValue] = Field({}, description="Merged into the request body.")
    vary: dict[str, Annotated[list[JsonValue], Field(min_length=1)]] = Field(
        {}, description="One value is drawn for each request. null leaves the field out."
    )
    shared_prefix: SharedPrefix | None = None
    cancel: Cancel | None = None
    turns: Tokens = Field(Length(1, 1), description="Turns in a conversation: 3 or 1..4.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not isinstance(self.turns.high, int) or not isinstance(self.turns.low, int) or self.turns.high > 1000:
            raise ValueError("turns is a count of at most 1000, such as 3 or 1..4")
        if owned := {"messages", "prompt", "text_input"} & {*self.params, *self.vary}:
            raise ValueError(f"loadgen writes {owned.pop()} itself; send your own prompts with --data or --body")
        return self


class Profile(Strict):
    """A mix of request kinds."""

    description: str = Field("", description="Which failure this profile looks for.")
    context_window: Window | None = Field(None, description="Otherwise the flag's, the server's, or 8192.")
    requests: list[Kind] = Field(min_length=1, max_length=200)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for number, kind in enumerate(self.requests, 1):
            kind.name = kind.name or f"kind-{number}"
        names = [kind.name for kind in self.requests]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two kinds are named {twice!r}; give each its own name")
        if not any(kind.weight for kind in self.requests):
            raise ValueError("every weight is 0; give at least one kind a weight above 0")
        return self


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Profile.model_json_schema()}
