"""Checks that a target can be reached over gRPC, and opens its channel."""

import re
import ssl
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from loadgen.errors import UsageError
from loadgen.model.endpoint import Target

if TYPE_CHECKING:
    from loadgen.net.grpc.channel import Channel

_PACKAGES = ("grpclib", "google", "google.protobuf")  # a parent first, or looking for its child raises
_STATUS_ERRORS = "triton_grpc_error"
_METADATA_NAME = re.compile(r"[0-9a-z_.-]+")
_METADATA_VALUE = re.compile(r"[ -~]*")


def check_target(target: Target) -> None:
    """Raise `UsageError` for options that gRPC cannot support."""
    if not all(map(find_spec, _PACKAGES)):
        raise UsageError("gRPC needs the `grpc` extra.", "Install it with: pip install 'loadgen[grpc]'")
    url = urlsplit(target.base)
    if target.proxy:
        raise UsageError("--proxy cannot carry gRPC.", "Give the address of the server, or of a gRPC gateway.")
    if url.path or target.query:
        hint = "Give the host and the port. Name a model with --model, and pass a key with --api-key or -H."
        raise UsageError("A gRPC address has no path prefix and no query.", hint)
    if not url.port and url.scheme == "grpc":
        raise UsageError("A gRPC address needs a port.", f"Triton's is usually {target.base}:8001.")
    for name, value in target.headers.items():
        if name == _STATUS_ERRORS:
            raise UsageError(f"loadgen never sends {name}: an error then crashes some versions of Triton.", "Drop it.")
        if not (_METADATA_NAME.fullmatch(name) and _METADATA_VALUE.fullmatch(value)):
            hint = "Its name may hold letters, digits and _ . -, and its value printable ASCII."
            raise UsageError(f"The header {name!a} cannot be sent as gRPC metadata.", hint)


def open_channel(target: Target, tls: ssl.SSLContext | None) -> "Channel":
    check_target(target)  # a worker on another machine may lack the extra
    from loadgen.net.grpc.channel import Channel

    return Channel(target, tls)
