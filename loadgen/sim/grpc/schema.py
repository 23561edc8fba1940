"""As much of Triton's grpc_service.proto and model_config.proto as the simulator serves."""

from typing import Any

from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessages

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
