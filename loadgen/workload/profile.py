"""The profile schema."""

import math
import re
from functools import partial
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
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

from loadgen.protocols.bodies import PROMPTS
from loadgen.units import LARGEST_COUNT, parse_count, parse_tokens, within
from loadgen.workload.lengths import FORMS, Length, parse_length

_MAX_TURNS = 1000  # every turn's text is made along with the first request
_MAX_KINDS = 200  # results are kept and shown for each kind
_MIN_WINDOW = 32  # less holds no chat template, prompt and answer
_MAX_WINDOW = 16 << 20  # above any model's, and a prompt that fills it still fits in memory
_MAX_NESTING = 100  # a schema nests a few times. Much deeper, JSON writers give up.
_MAX_VALUES = 1_000_000  # in one field of a body
_PROMPT_FIELDS = set(PROMPTS)
_FRACTION = re.compile(r"\s*(?P<number>\d+(?:\.\d+|,\d{1,2})?)\s*(?P<percent>%?)\s*")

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
    """Takes `10%` and `0,1` too. Anything else is left for pydantic to judge."""
    if not isinstance(value, str):
        return value
    found = _FRACTION.fullmatch(value)
    if not found:
        return value
    number = float(found["number"].replace(",", "."))
    if found["percent"]:
        return number / 100
    return number


def _count(value: object) -> int:
    # Given `parse_count` itself, pydantic could take its second parameter for one of its own.
    return within(parse_count(value), 0, LARGEST_COUNT)


def _window(value: object) -> int:
    return within(parse_tokens(value), 0, _MAX_WINDOW)


def _weight(value: float) -> float:
    return within(value, 0, LARGEST_COUNT)


def sendable(value: object) -> object:
    """Refuses what cannot be written as JSON, or only at great length."""
    waiting = [(value, 0)]
    seen = 1
    while waiting:
        item, depth = waiting.pop()
        if isinstance(item, float) and not math.isfinite(item):
            raise ValueError(f"JSON has no number {item}; put it in quotes to send it as text")
        if isinstance(item, dict | list | tuple):
            seen += len(item)
            if depth >= _MAX_NESTING or seen > _MAX_VALUES:
                raise ValueError(f"may hold at most {_MAX_VALUES:,} values, nested at most {_MAX_NESTING} deep")
            waiting += [(inner, depth + 1) for inner in (item.values() if isinstance(item, dict) else item)]
    return value


_Stored = PlainSerializer(Length.stored)
Tokens = Annotated[Length, PlainValidator(parse_length), _Stored, WithJsonSchema(_LENGTH_SCHEMA)]
TokensOrNone = Annotated[
    Length, PlainValidator(partial(parse_length, least=0)), _Stored, WithJsonSchema(_LENGTH_SCHEMA)
]
Window = Annotated[int, Field(ge=_MIN_WINDOW), BeforeValidator(_window), WithJsonSchema(_NUMBER)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_count), WithJsonSchema(_NUMBER)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_fraction)]
Weight = Annotated[float, Field(ge=0), BeforeValidator(_fraction), AfterValidator(_weight)]
BodyValue = Annotated[JsonValue, BeforeValidator(sendable)]


# A docstring on a model is printed in the JSON schema.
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
    weight: Weight = Field(1, description="How often this kind is drawn, relative to the others.")
    input_tokens: Tokens = Field(description="Prompt length, chat template included.")
    output_tokens: Tokens = Field(description="Answer length, clipped to the window less the input.")
    params: dict[str, BodyValue] = Field({}, description="Merged into the request body.")
    vary: dict[str, Annotated[list[BodyValue], Field(min_length=1)]] = Field(
        {}, description="One value is drawn for each request. null leaves the field out."
    )
    shared_prefix: SharedPrefix | None = None
    cancel: Cancel | None = None
    turns: Tokens = Field(Length(1, 1), description="Turns in a conversation: 3 or 1..4.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.turns.has_share or self.turns.high > _MAX_TURNS:
            raise ValueError(f"turns is a count of at most {_MAX_TURNS}, such as 3 or 1..4")
        owned = _PROMPT_FIELDS & {*self.params, *self.vary}
        if owned:
            raise ValueError(f"loadgen writes {owned.pop()} itself; send your own prompts with --data or --body")
        return self


class Profile(Strict):
    """A mix of request kinds."""

    description: str = Field("", description="Which failure this profile looks for.")
    context_window: Window | None = Field(None, description="Otherwise the flag's, the server's, or 8192.")
    requests: list[Kind] = Field(min_length=1, max_length=_MAX_KINDS)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for number, kind in enumerate(self.requests, 1):
            if not kind.name:
                kind.name = f"kind-{number}"
        names = [kind.name for kind in self.requests]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two kinds are named {name!r}; give each its own name")
        if not any(kind.weight for kind in self.requests):
            raise ValueError("every weight is 0; give at least one kind a weight above 0")
        return self


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Profile.model_json_schema()}
