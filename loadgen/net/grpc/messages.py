"""The messages of Triton's GRPCInferenceService, with only the fields that loadgen uses.

They are declared as data, since generated code would tie loadgen to one version of protobuf.
"""

from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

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
