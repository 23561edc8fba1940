"""Provide the tools that a request offers, in OpenAI's chat form. They are the user's own, or made up.

A run stores only its seed, so the made-up ones are part of the stored format.
"""

from collections.abc import Sequence
from functools import cache
from itertools import product

from loadgen.model.format import Json
from loadgen.protocols.discovery import field, objects
from loadgen.protocols.messages import named_tool

MODES = ("auto", "required", "none")  # any other tool_choice names a tool
_SCHEMA_KEYS = ("input_schema", "inputSchema")  # as Anthropic and MCP spell `parameters`
_VERBS = ("get", "list", "update", "check", "create", "cancel", "archive", "export")
_NOUNS = (
    *("order", "invoice", "flight", "meeting", "payment", "report", "booking", "parcel"),
    *("account", "contact", "message", "reminder", "contract", "device", "project", "refund"),
    *("review", "route", "survey", "task", "budget", "claim", "coupon", "course"),
    *("document", "event", "lease", "permit", "policy", "product", "quote", "shift"),
)
MOST_MADE_UP = len(_VERBS) * len(_NOUNS)
# Every value is bounded, so that even a weak model ends its call in a few dozen tokens.
_ARGUMENTS: dict[str, Json] = {
    "city": {"type": "string", "description": "The office that holds it.", "enum": ["Oslo", "Lima", "Kyoto"]},
    "number": {"type": "integer", "description": "Its number in that office.", "minimum": 1, "maximum": 99},
    "urgent": {"type": "boolean", "description": "Whether it must be done today."},
    "status": {"type": "string", "description": "The state that it is in.", "enum": ["open", "closed"]},
    "year": {"type": "integer", "description": "The year that it belongs to.", "minimum": 2000, "maximum": 2099},
}
_ARGUMENTS_EACH = 2


def closed_object(**properties: Json) -> Json:
    """Return the schema of an object with exactly these properties."""
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def function_tool(name: str, **fields: object) -> Json:
    return {"type": "function", "function": {"name": name, **fields}}


def made_up(count: int) -> list[Json]:
    """Return the first `count` tools of a fixed list. Like an application's, they are the same in every request."""
    return _catalogue()[:count]


@cache
def _catalogue() -> list[Json]:
    names = list(_ARGUMENTS)
    tools = []
    for place, (verb, noun) in enumerate(product(_VERBS, _NOUNS)):
        taken = [names[(place + step) % len(names)] for step in range(_ARGUMENTS_EACH)]
        parameters = closed_object(**{name: _ARGUMENTS[name] for name in taken})
        description = f"{verb.capitalize()} the user's {noun}."
        tools.append(function_tool(f"{verb}_{noun}", description=description, parameters=parameters))
    return tools


def own_tools(written: Sequence[object]) -> list[Json]:
    """Check a user's tools. Each may be in the chat form, or bare, as Anthropic and MCP write them."""
    tools = [_own_tool(tool, number) for number, tool in enumerate(written, 1)]
    seen = set()
    for name in names_of(tools):
        if name in seen:
            raise ValueError(f"two tools are named {name!r}")
        seen.add(name)
    return tools


def _own_tool(tool: object, number: int) -> Json:
    function = field(tool, "function") or tool
    name = field(function, "name")
    if not (isinstance(tool, dict) and name and isinstance(name, str)) or tool.get("type", "function") != "function":
        raise ValueError(
            f"tool {number} is not a function with a name; write {{name: …, description: …, parameters: …}}"
        )
    if function is tool:
        fields = {"parameters" if key in _SCHEMA_KEYS else key: value for key, value in tool.items() if key != "type"}
        tool = function_tool(**fields)
    if not isinstance(tool["function"].get("parameters", {}), dict):
        raise ValueError(f"the parameters of {name} should be a JSON Schema, such as {{type: object, properties: …}}")
    return {"type": "function"} | tool


def names_of(tools: object) -> list[str]:
    return [str(field(field(tool, "function"), "name")) for tool in objects(tools)]


def spelt_choice(choice: object) -> object:
    """Return a tool_choice as the API takes it, with a tool's bare name made into an object."""
    return function_tool(choice) if isinstance(choice, str) and choice not in MODES else choice


def chosen_name(choice: object) -> str | None:
    name = named_tool(spelt_choice(choice))
    return None if name is None else str(name)


def ask_for(name: str) -> str:
    """Return a sentence for the end of a prompt, since no model would call a tool for random words."""
    return f"\nCall the tool {name} now, with any arguments that fit it."
