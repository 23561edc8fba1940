"""A generate body as tensors, and tensors as a generate event. Triton's HTTP front end does the same."""

import json
import math
import struct
from typing import Any

from loadgen.model.endpoint import Tensor
from loadgen.model.format import Json
from loadgen.net.grpc.messages import InferRequest

_TEXT = "BYTES"
_LENGTH = struct.Struct("<I")  # before each element of text
_FORMATS = {
    "BOOL": "?",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", str: "string_param", float: "double_param"}
_ANY_SIZE = -1
# What `TritonAnswer` reads. Logits and the like would cost more than all the rest.
_OUTPUTS_READ = frozenset({"text_output", "finish_reason", "num_input_tokens", "num_output_tokens"})


class Unsendable(Exception):
    """A body that has no form as tensors. Triton refuses the same over HTTP."""


def infer_request(model: str, version: str, body: bytes, tensors: dict[str, Tensor]) -> Any:
    """A field that the model declares is an input, and any other is a parameter."""
    request = InferRequest(model_name=model, model_version=version)
    for name, value in _fields(body).items():
        tensor = tensors.get(name)
        try:
            if tensor:
                values = value if isinstance(value, list) else [value]
                request.inputs.add(name=name, datatype=tensor.datatype, shape=_shape(tensor, len(values)))
                request.raw_input_contents.append(_packed(tensor.datatype, values))
            else:
                request.parameters.add(key=name, value={_PARAMETER_FIELDS[type(value)]: value})
        except (KeyError, TypeError, ValueError, OverflowError, struct.error):
            wanted = f"the model's type for it, {tensor.datatype}" if tensor else "a parameter, which is a single value"
            raise Unsendable(f"loadgen did not send it: {name!a} does not fit {wanted}") from None
    return request


def _fields(body: bytes) -> Json:
    """One may stand at the top or under `parameters` alike."""
    try:
        fields = json.loads(body)
        nested = fields.pop("parameters", {})
        return dict(fields | nested)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise Unsendable("loadgen did not send it: the body and its `parameters` must be JSON objects") from None


def _shape(tensor: Tensor, count: int) -> list[int]:
    """The innermost free dimension takes what the fixed ones leave. Triton refuses a count that does not fit."""
    shape = [1 if size == _ANY_SIZE else size for size in tensor.shape]
    if free := [place for place, size in enumerate(tensor.shape) if size == _ANY_SIZE]:
        shape[free[-1]] = count // (math.prod(shape) or 1)
    return shape


def _packed(datatype: str, values: list[Any]) -> bytes:
    if datatype == _TEXT:
        texts = [str.encode(value, errors="surrogatepass") for value in values]
        return b"".join(_LENGTH.pack(len(text)) + text for text in texts)
    if any(isinstance(value, bool) != (datatype == "BOOL") for value in values):  # struct would take "no" for true
        raise TypeError(datatype)
    return struct.pack(f"<{len(values)}{_FORMATS[datatype]}", *values)


def event_of(response: Any) -> Json:
    """The first element of each output. Raises `ValueError` where the contents do not match the tensors."""
    event = {}
    try:
        for place, output in enumerate(response.outputs[:]):  # a slice is quicker to go through than protobuf's list
            name = output.name
            if name in _OUTPUTS_READ:
                raw = response.raw_output_contents[place]
                event[name] = _first(output.datatype, raw) if raw else None
    except (KeyError, IndexError, struct.error):
        raise ValueError("an output's contents do not match its type") from None
    return event


def _first(datatype: str, raw: bytes) -> Any:
    if datatype != _TEXT:
        return struct.unpack_from(f"<{_FORMATS[datatype]}", raw)[0]
    end = _LENGTH.size + _LENGTH.unpack_from(raw)[0]
    if end > len(raw):
        raise IndexError(end)
    return raw[_LENGTH.size : end].decode(errors="replace")  # a token may be half a character
