"""The parts of Triton's protobuf messages that the simulator serves, and its tensors as JSON and back."""

import struct
from typing import Any, NamedTuple

from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessages

from loadgen.sim.apis.base import Json
from loadgen.sim.generation import Refusal

# Each field is "TYPE NAME NUMBER", and [] marks a list.
_SCHEMA = {
    "ModelRequest": "string name 1, string version 2",
    "Flag": "bool value 1",
    "ServerMetadata": "string name 1, string version 2",
    "ModelIndex": "string name 1, string version 2, string state 3",
    "RepositoryIndex": "[]ModelIndex models 1",
    "Tensor": "string name 1, string datatype 2, []int64 shape 3",
    "ModelMetadata": "string name 1, []Tensor inputs 4",
    "ModelInput": "string name 1, int32 data_type 2, []int64 dims 4, bool optional 8",
    "Policy": "bool decoupled 1",
    "Config": "string name 1, int32 max_batch_size 4, []ModelInput input 5, Policy model_transaction_policy 19",
    "ModelConfig": "Config config 1",
    "Choice": "bool bool_param 1, int64 int64_param 2, string string_param 3, double double_param 4",
    "Entry": "string key 1, Choice value 2",
    "Request": "string model_name 1, string model_version 2, string id 3, []Entry parameters 4, []Tensor inputs 5, "
    "[]bytes raw_input_contents 7",
    "Response": "string model_name 1, string model_version 2, string id 3, []Entry parameters 4, []Tensor outputs 5, "
    "[]bytes raw_output_contents 6",
    "StreamResponse": "string error_message 1, Response infer_response 2",
}


def _field(declaration: str) -> FieldDescriptorProto:
    written, name, number = declaration.split()
    kind = written.removeprefix("[]")
    field = FieldDescriptorProto(name=name, number=int(number))
    field.label = field.LABEL_OPTIONAL if kind == written else field.LABEL_REPEATED
    if kind in _SCHEMA:
        field.type_name = kind
    else:
        field.type = field.Type.Value(f"TYPE_{kind.upper()}")
    return field


_TYPES = [DescriptorProto(name=name, field=map(_field, fields.split(","))) for name, fields in _SCHEMA.items()]
_FILE = FileDescriptorProto(name="sim.proto", message_type=_TYPES)
MESSAGES: dict[str, Any] = GetMessages([_FILE], DescriptorPool())


class Datatype(NamedTuple):
    name: str
    number: int  # in a model's config
    code: str = ""  # for `struct`


_BOOL = Datatype("BOOL", 1, "?")
_UINT64 = Datatype("UINT64", 5, "Q")
_INT32 = Datatype("INT32", 8, "i")
_FP32 = Datatype("FP32", 11, "f")
_BYTES = Datatype("BYTES", 13)
# An input has the first type for which its name holds one of these.
_BY_NAME = (
    (_BYTES, ("text_input", "_words", "sampling_parameters", "param_stop")),
    (_BOOL, ("stream", "stop", "return_", "exclude_")),
    (_UINT64, ("seed",)),
    (_FP32, ("temperature", "top_p", "penalty")),
)
_LISTS = ("_words", "param_stop")
_UNBATCHED = "vllm_model"  # its engine does its own batching
_MAX_BATCH_SIZE = 64
_DIGITS = 6  # those of an FP32 that can be trusted


def datatype_of(name: str) -> Datatype:
    return next((datatype for datatype, parts in _BY_NAME if any(part in name for part in parts)), _INT32)


def max_batch_size(model: str) -> int:
    return 0 if model == _UNBATCHED else _MAX_BATCH_SIZE


def dims_of(name: str) -> list[int]:
    return [-1] if name.endswith(_LISTS) else [1]


def shape_of(model: str, name: str) -> list[int]:
    return [-1, *dims_of(name)] if max_batch_size(model) else dims_of(name)


def read_body(request: Any, declared: list[str]) -> Json:
    """What the generate route would have been sent. Raises a Refusal in Triton's words."""
    body = {entry.key: value for entry in request.parameters for _, value in entry.value.ListFields()}
    if len(request.inputs) != len(request.raw_input_contents):
        raise Refusal(400, "expected one entry of raw_input_contents for each input")
    for tensor, raw in zip(request.inputs, request.raw_input_contents, strict=True):
        _check(request.model_name, tensor, declared)
        try:
            values = _values(datatype_of(tensor.name), raw)
            body[tensor.name] = values if tensor.name.endswith(_LISTS) else values[0]
        except (struct.error, IndexError):
            raise Refusal(400, f"input byte size mismatch for input '{tensor.name}'") from None
    return body


def _check(model: str, tensor: Any, declared: list[str]) -> None:
    name = tensor.name
    if name not in declared:
        raise Refusal(400, f"unexpected inference input '{name}' for model '{model}'")
    datatype = datatype_of(name).name
    if tensor.datatype != datatype:
        said = f"inference input '{name}' data-type is '{tensor.datatype}', but model '{model}' expects '{datatype}'"
        raise Refusal(400, said)
    wanted = shape_of(model, name)
    given = list(tensor.shape)
    if len(given) != len(wanted) or any(size not in (-1, got) for size, got in zip(wanted, given, strict=True)):
        raise Refusal(400, f"unexpected shape for input '{name}' for model '{model}'. Expected {wanted}, got {given}")


def _values(datatype: Datatype, raw: bytes) -> list[Any]:
    if datatype.code:
        numbers = [number for (number,) in struct.iter_unpack(f"<{datatype.code}", raw)]
        return [float(f"{number:.{_DIGITS}g}") for number in numbers] if datatype is _FP32 else numbers
    texts = []
    while raw:
        (size,) = struct.unpack_from("<I", raw)
        text, raw = struct.unpack(f"<4x{size}s{max(0, len(raw) - 4 - size)}s", raw)
        texts.append(text.decode(errors="replace"))
    return texts


def write_response(event: Json, final: bool) -> Any:
    """Each field of a generate event but the model's name and version is an output."""
    outputs = dict(event)
    response = MESSAGES["Response"](
        model_name=outputs.pop("model_name", None),
        model_version=outputs.pop("model_version", None),
        parameters=[{"key": "triton_final_response", "value": {"bool_param": final}}],
    )
    for name, value in outputs.items():
        if isinstance(value, str):
            text = value.encode(errors="replace")
            response.outputs.add(name=name, datatype=_BYTES.name, shape=[1])
            response.raw_output_contents.append(struct.pack("<I", len(text)) + text)
        else:
            response.outputs.add(name=name, datatype=_INT32.name, shape=[1])
            response.raw_output_contents.append(struct.pack("<i", value))
    return response
