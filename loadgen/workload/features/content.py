"""What a request holds beside plain text, and what its answer is to follow."""

from loadgen.protocols import chat_terms
from loadgen.workload.features.feature import Draft, Feature, Scope, Variant
from loadgen.workload.tools import closed_object, function_tool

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


def _leave_room_for_json(draft: Draft) -> None:
    draft.answer = max(draft.answer, min(_JSON_TOKENS, draft.scope.long_answer - 1))


def _formats(scope: Scope) -> list[Variant]:
    return [("response_format", name) for name in (*_SCHEMAS, "any")] if scope.takes("response_format") else []


def _ask_json(draft: Draft, field: str, name: str) -> None:
    _leave_room_for_json(draft)
    draft.params[field] = {"type": "json_object"}
    if name in _SCHEMAS:
        draft.params[field] = {"type": "json_schema", "json_schema": {"name": name, "schema": _SCHEMAS[name]}}


def _offer_tool(draft: Draft, way: str, choice: str) -> None:
    _leave_room_for_json(draft)
    draft.params |= {"tools": [_TOOL], "tool_choice": _TOOL_CHOICES[choice]}
    draft.extra += _TOOL_TOKENS


def _add_image(draft: Draft, way: str, side: int) -> None:
    draft.image_side = side
    draft.extra += min(_IMAGE_TOKENS, draft.scope.window // 2)


def _add_postscript(draft: Draft, way: str, name: str) -> None:
    draft.postscript = _POSTSCRIPTS[name]
    draft.extra += len(draft.postscript.encode()) // _BYTES_A_TOKEN


def _if_taken(scope: Scope, field: str, variants: list[Variant]) -> list[Variant]:
    return variants if scope.takes(field) else []


SCHEMA = Feature("schema", _formats, _ask_json, clashes=("tools",), ends_answer=True)
TOOLS = Feature(
    "tools",
    lambda scope: _if_taken(scope, "tools", [("tools", choice) for choice in _TOOL_CHOICES]),
    _offer_tool,
    clashes=("apis",),
    ends_answer=True,
)
IMAGES = Feature(
    "images",
    lambda scope: _if_taken(scope, chat_terms.IMAGES, [("image", side) for side in _IMAGE_SIDES]),
    _add_image,
    clashes=("apis",),
)
NON_ASCII = Feature("non-ascii", lambda scope: [("non-ascii", name) for name in _POSTSCRIPTS], _add_postscript)
