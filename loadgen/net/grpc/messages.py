"""Triton's gRPC messages, and their conversion from and to the JSON of its generate API.

The messages are declared as data, since generated code would tie loadgen to one version of protobuf.
They have only the fields that loadgen uses.
"""

import json
import math
import struct
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from loadgen.model.endpoint import Tensor
from loadgen.model.format import Json

_Proto = descriptor_pb2.FieldDescriptorProto


class _Field(NamedTuple):
    number: int
    kind: str  # a scalar type, or the name of a message
    repeated: bool = False


# On the wire, a map is a list of entries. An error is bytes, since Triton quotes prompts that need not be UTF-8.
_MESSAGES = {
    "Value": {
        "bool_param": _Field(1, "bool"),
        "int64_param": _Field(2, "int64"),
        "string_param": _Field(3, "string"),
        "double_param": _Field(4, "double"),
    },
    "Parameter": {"key": _Field(1, "string"), "value": _Field(2, "Value")},
    "Tensor": {"name": _Field(1, "string"), "datatype": _Field(2, "string"), "shape": _Field(3, "int64", True)},
    "InferRequest": {
        "model_name": _Field(1, "string"),
        "model_version": _Field(2, "string"),
        "parameters": _Field(4, "Parameter", True),
        "inputs": _Field(5, "Tensor", True),
        "raw_input_contents": _Field(7, "bytes", True),
    },
    "InferResponse": {
        "parameters": _Field(4, "Parameter", True),
        "outputs": _Field(5, "Tensor", True),
        "raw_output_contents": _Field(6, "bytes", True),
    },
    "StreamResponse": {"error_message": _Field(1, "bytes"), "infer_response": _Field(2, "InferResponse")},
    "Named": {"name": _Field(1, "string"), "version": _Field(2, "string")},
    "Health": {"well": _Field(1, "bool")},
    "Listed": {"name": _Field(1, "string"), "state": _Field(3, "string")},
    "Index": {"models": _Field(1, "Listed", True)},
    "Metadata": {"inputs": _Field(4, "Tensor", True)},
    "Input": {"name": _Field(1, "string"), "optional": _Field(8, "bool")},
    "Policy": {"decoupled": _Field(1, "bool")},
    "Config": {"input": _Field(5, "Input", True), "model_transaction_policy": _Field(19, "Policy")},
    "ConfigResponse": {"config": _Field(1, "Config")},
}


def _classes() -> dict[str, Any]:
    # In proto2 a field that was set is sent even if it is zero, as a member of Triton's `oneof` must be.
    file = descriptor_pb2.FileDescriptorProto(name="triton.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, field in fields.items():
            label = _Proto.LABEL_REPEATED if field.repeated else _Proto.LABEL_OPTIONAL
            declared = message.field.add(name=field_name, number=field.number, label=label)
            if field.kind in _MESSAGES:
                declared.type_name = field.kind
            else:
                declared.type = _Proto.Type.Value(f"TYPE_{field.kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _classes()
InferRequest = _CLASSES["InferRequest"]
InferResponse = _CLASSES["InferResponse"]
StreamResponse = _CLASSES["StreamResponse"]
Named = _CLASSES["Named"]  # a model, or the server itself. With nothing set, it serves as an empty request.
Health = _CLASSES["Health"]
Index = _CLASSES["Index"]
Metadata = _CLASSES["Metadata"]
ConfigResponse = _CLASSES["ConfigResponse"]


_TEXT = "BYTES"
_LENGTH = struct.Struct("<I")  # before each element of text
STRUCT_CODES = {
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
    """The body cannot be turned into tensors. Triton refuses such a body over HTTP too."""


def infer_request(model: str, version: str, body: bytes, tensors: dict[str, Tensor]) -> Any:
    """Build the request. A field that the model declares becomes an input, and any other a parameter."""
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
    """Return the body's fields, whether they are at the top or under `parameters`."""
    try:
        fields = json.loads(body)
        nested = fields.pop("parameters", {})
        return dict(fields | nested)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise Unsendable("loadgen did not send it: the body and its `parameters` must be JSON objects") from None


def _shape(tensor: Tensor, count: int) -> list[int]:
    """Return the shape for `count` values. The innermost free dimension takes what the fixed ones leave."""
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
    return struct.pack(f"<{len(values)}{STRUCT_CODES[datatype]}", *values)


def event_of(response: Any) -> Json:
    """Return the first element of each output. Raise `ValueError` if the contents do not match the tensors."""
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
        return struct.unpack_from(f"<{STRUCT_CODES[datatype]}", raw)[0]
    end = _LENGTH.size + _LENGTH.unpack_from(raw)[0]
    if end > len(raw):
        raise IndexError(end)
    return raw[_LENGTH.size : end].decode(errors="replace")  # a token may be half a character
