"""What a reproducer has to say differently for Triton's gRPC port."""

import re
from typing import NamedTuple

from loadgen.model.endpoint import Dialect, Tensor
from loadgen.report.repro.calls import Calls

_ENDLESS = 1_000_000  # messages, which no honest answer has


class Grpc(NamedTuple):
    model: str
    version: str
    inputs: dict[str, Tensor]  # those that the script sends
    endless: int = _ENDLESS


def grpc_facts(dialect: Dialect, calls: Calls) -> Grpc:
    bodies = [call.body for call in calls.every]
    nested = [body["parameters"] for body in bodies if isinstance(body.get("parameters"), dict)]
    sent = {name for fields in (*bodies, *nested) for name in fields}
    inputs = {name: tensor for name, tensor in dialect.tensors.items() if name in sent}
    return Grpc(dialect.model or "", dialect.root.partition("/versions/")[2], inputs)


def issue_over_grpc(issue: str, dialect: Dialect) -> str:
    """The report that was written for generate, whose bodies these requests have."""
    method = "ModelStreamInfer" if dialect.decoupled else "ModelInfer"
    lines = issue.split("\n")
    for place, line in enumerate(lines):
        if line.startswith("POST /v2/models/"):
            lines[place] = re.sub(r"POST .*/generate(\\?_stream)?", f"gRPC {method}, with these inputs", line, count=1)
        elif line.startswith("- `repro.py` needs only Python"):
            lines[place] = line.replace("only Python", "Python with `grpclib` and `protobuf`")
    return "\n".join(lines)
