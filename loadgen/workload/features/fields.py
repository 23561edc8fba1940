"""Fields that tell the sampler what to do. A batch must keep each request's apart."""

from collections.abc import Callable, Iterator
from typing import Any

from loadgen.model.request import Request
from loadgen.model.spec import FeatureValue
from loadgen.protocols.bodies import encode, fields_in
from loadgen.protocols.messages import IMAGES
from loadgen.workload.features.feature import Feature, Option, RequestDraft, Scope
from loadgen.workload.tools import closed_object, function_tool

# What a request holds beside plain text, and what its answer is to follow.


_JSON_TOKENS = 48  # room for the answer to end, since only a finished one can be checked
_TOOL_TOKENS = 300  # at most, for the tool and the template's words about it
_IMAGE_TOKENS = 1500  # at most, for a small image
_IMAGE_SIDES = (32, 224)  # pixels
_POSTSCRIPTS = {
    "chinese": "请用中文继续写下去。",
    "emoji": "🙂👩‍🚀🇮🇸",
    "accents": "Ça va, señor? Привет! שלום e\u0301",
}
_BYTES_A_TOKEN = 1  # at worst


_SCHEMAS = {
    "verdict": closed_object(agree={"type": "boolean"}),
    "mood": closed_object(mood={"enum": ["glad", "sad"]}, stars={"type": "integer", "minimum": 1, "maximum": 5}),
}
_TOOL = function_tool("weather", parameters=closed_object(city={"enum": ["Oslo", "Lima"]}))
_TOOL_CHOICES = {"auto": "auto", "required": "required", "named": function_tool("weather")}


def _leave_room_for_json(draft: RequestDraft) -> None:
    draft.answer = max(draft.answer, min(_JSON_TOKENS, draft.scope.long_answer - 1))


def _formats(scope: Scope) -> list[Option]:
    return [("response_format", name) for name in (*_SCHEMAS, "any")] if scope.takes("response_format") else []


def _ask_json(draft: RequestDraft, field: str, name: str) -> None:
    _leave_room_for_json(draft)
    draft.params[field] = {"type": "json_object"}
    if name in _SCHEMAS:
        draft.params[field] = {"type": "json_schema", "json_schema": {"name": name, "schema": _SCHEMAS[name]}}


def _offer_tool(draft: RequestDraft, variant: str, choice: str) -> None:
    _leave_room_for_json(draft)
    draft.params |= {"tools": [_TOOL], "tool_choice": _TOOL_CHOICES[choice]}
    draft.extra += _TOOL_TOKENS


def _add_image(draft: RequestDraft, variant: str, side: int) -> None:
    draft.image_side = side
    draft.extra += min(_IMAGE_TOKENS, draft.scope.window // 2)


def _add_postscript(draft: RequestDraft, variant: str, name: str) -> None:
    draft.postscript = _POSTSCRIPTS[name]
    draft.extra += len(draft.postscript.encode()) // _BYTES_A_TOKEN


def _if_taken(scope: Scope, field: str, variants: list[Option]) -> list[Option]:
    return variants if scope.takes(field) else []


SCHEMA = Feature("schema", _formats, _ask_json, clashes=("tools",), ends_answer=True)
TOOLS = Feature(
    "tools",
    lambda scope: _if_taken(scope, "tools", [("tools", choice) for choice in _TOOL_CHOICES]),
    _offer_tool,
    clashes=("apis",),
    ends_answer=True,
)
IMAGES_FEATURE = Feature(
    "images",
    lambda scope: _if_taken(scope, IMAGES, [("image", side) for side in _IMAGE_SIDES]),
    _add_image,
    clashes=("apis",),
)
NON_ASCII = Feature("non-ascii", lambda scope: [("non-ascii", name) for name in _POSTSCRIPTS], _add_postscript)


# Fields that tell the sampler what to do. A batch must keep each request's apart.


# Most requests have it, so that luck explains no wrong answer. It does not count as trying `sampling`.
GREEDY = FeatureValue("sampling", "temperature", "0")
_INPUTS = (2, 8)


def _is_input(scope: Scope, name: str, value: Any) -> bool:
    """A model that declares its inputs ignores any other field, which would then test nothing."""
    dialect = scope.endpoint.dialect
    request = encode(Request(index=0, params={name: value}), dialect)
    return not dialect.inputs or fields_in(request.body) <= dialect.inputs.keys()


def _fields(**values: list[Any]) -> Callable[[Scope], Iterator[Option]]:
    def variants(scope: Scope) -> Iterator[Option]:
        for name, listed in values.items():
            if name not in scope.fixed and scope.takes(name) and _is_input(scope, name, listed[0]):
                yield from ((name, value) for value in listed)

    return variants


def _several(scope: Scope) -> Iterator[Option]:
    """Embeddings have an answer for each input."""
    if batch_size := scope.endpoint.dialect.batch_size:
        return (("inputs", count) for count in sorted({*_INPUTS, batch_size} - {1}))
    return _fields(n=[2, 3, 4])(scope)


def _ask_several(draft: RequestDraft, variant: str, count: int) -> None:
    if variant == "inputs":
        draft.inputs = count
    else:
        _set(draft, variant, count)


def _set(draft: RequestDraft, name: str, value: Any) -> None:
    if draft.scope.generates:  # embeddings are greedy as they are
        draft.params[name] = value


def _ask_logprobs(draft: RequestDraft, variant: str, rivals: int) -> None:
    for name, usual in draft.protocol.logprob_fields.items():
        draft.params[name] = True if usual is True else rivals


SAMPLING = Feature(
    "sampling",
    _fields(temperature=[0, 0.7, 1.4], top_p=[0.3, 0.95], top_k=[1, 40], min_p=[0.05, 0.3]),
    _set,
    combines=True,
)
PENALTIES = Feature(
    "penalties",
    # llama.cpp has its own name for the third.
    _fields(presence_penalty=[1.0], frequency_penalty=[0.5, 1.5], repetition_penalty=[1.2], repeat_penalty=[1.2]),
    _set,
    combines=True,
)
SEED = Feature("seed", _fields(seed=[7, 123456789]), _set)
# Low ids, which every vocabulary has.
LOGIT_BIAS = Feature("logit-bias", _fields(logit_bias=[{"100": 2}, {"90": -100, "110": -100}]), _set)
CHOICES = Feature("choices", _several, _ask_several)
LOGPROBS = Feature(
    "logprobs", lambda scope: [("logprobs", 1), ("logprobs", 5)] if scope.protocol.logprob_fields else [], _ask_logprobs
)
STOP = Feature(
    "stop",
    _fields(stop=[[" the"], ["\n", ".", " and"], ["THE END"]]),
    _set,
    ends_answer=True,
    excuses=("empty",),  # the answer may open with one
)
