"""A request as the inputs that this model declares."""

import json

from loadgen.model.endpoint import Dialect
from loadgen.model.format import Json
from loadgen.model.request import Request
from loadgen.protocols.messages import flatten

MINIMUMS = ("min_tokens", "min_length", "sampling_param_min_tokens")
_SWITCHES = (
    "exclude_input_in_output",
    "sampling_param_exclude_input_from_output",
    "return_finish_reason",
    "return_num_input_tokens",
    "return_num_output_tokens",
)
_RENAMED = {"seed": "random_seed", "stop": "stop_words"}
_DEFAULT_LIMIT = 256  # most models require a limit, even of a request that has none


def force_field(inputs: dict[str, bool]) -> str | None:
    if _takes_one_string(inputs):
        return "ignore_eos"
    return next((name for name in (*MINIMUMS, "sampling_param_ignore_eos") if name in inputs), None)


def fill(request: Request, dialect: Dialect, stream: bool) -> Json:
    inputs = dialect.inputs
    body: Json = {"text_input": flatten(request.messages), **_fixed(inputs, stream)}
    options = _options(request, dialect)
    if not _takes_one_string(inputs):
        return body | {_input_name(name, inputs): value for name, value in options.items()}
    declared = {name: value for name, value in options.items() if name in inputs}
    sampling = {name: value for name, value in options.items() if name not in inputs}
    return {"sampling_parameters": json.dumps(sampling)} | body | declared


def greedy(body: Json, inputs: dict[str, bool]) -> Json:
    if _takes_one_string(inputs) and "sampling_parameters" in body:
        return body | {"sampling_parameters": json.dumps(json.loads(body["sampling_parameters"]) | {"temperature": 0})}
    name = _input_name("temperature", inputs)
    if name not in inputs and not _takes_one_string(inputs):
        return body
    nested = body.get("parameters")
    if isinstance(nested, dict) and name in nested:
        return body | {"parameters": nested | {name: 0}}
    return body | {name: 0}


def _takes_one_string(inputs: dict[str, bool]) -> bool:
    """The vLLM backend: all options travel in one JSON string."""
    return "sampling_parameters" in inputs and "max_tokens" not in inputs


def _fixed(inputs: dict[str, bool], stream: bool) -> Json:
    fields: Json = {name: True for name in _SWITCHES if name in inputs}
    fields |= {name: "" for name in ("bad_words", "stop_words") if inputs.get(name)}  # older ensembles require them
    return fields | {name: stream for name in ("stream", "streaming") if name in inputs}


def _options(request: Request, dialect: Dialect) -> Json:
    options: Json = {"max_tokens": request.output_tokens or _DEFAULT_LIMIT}
    field = dialect.force_field
    if request.forced and field:
        options[field] = True if field.endswith("ignore_eos") else request.output_tokens
    return options | request.params


def _input_name(option: str, inputs: dict[str, bool]) -> str:
    # The prefixed name comes first: the LLM API model's plain `stop` input cancels a request.
    names = (f"sampling_param_{option}", option, _RENAMED.get(option, option))
    return next((name for name in names if name in inputs), option)
