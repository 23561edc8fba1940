"""The calls that stand for Triton's small HTTP pages."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

from loadgen.model.format import Json
from loadgen.net.grpc import messages

_MODEL_PATH = re.compile(r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?(?P<route>/\w+)?")


class Route(NamedTuple):
    path: str  # with MODEL in the place of a model's root
    model: str = ""
    version: str = ""


class PageCall(NamedTuple):
    method: str
    reply: Any  # its message class
    content: Callable[[Any], object]  # the page's JSON, or None where HTTP says no with its status


def read_route(path: str) -> Route:
    found = _MODEL_PATH.fullmatch(path)
    if not found:
        return Route(path)
    name, version, route = found.groups(default="")
    return Route(f"MODEL{route}", unquote(name), version)


def _server(reply: Any) -> Json:
    return {"name": str(reply.name), "version": str(reply.version)}


def _health(reply: Any) -> Json | None:
    return {} if reply.well else None


def _index(reply: Any) -> list[Json]:
    """A model that was never loaded has no state, which over HTTP is left out."""
    return [{"name": str(model.name), **({"state": str(model.state)} if model.state else {})} for model in reply.models]


def _metadata(reply: Any) -> Json:
    inputs = [{"name": str(one.name), "datatype": str(one.datatype), "shape": list(one.shape)} for one in reply.inputs]
    return {"inputs": inputs}


def _config(reply: Any) -> Json:
    return {
        "input": [{"name": str(one.name), "optional": one.optional} for one in reply.config.input],
        "model_transaction_policy": {"decoupled": reply.config.model_transaction_policy.decoupled},
    }


PAGES = {
    "/health": PageCall("ServerLive", messages.Health, _health),  # where loadgen knocks to see if a port is held
    "/v2": PageCall("ServerMetadata", messages.Named, _server),
    "/v2/health/live": PageCall("ServerLive", messages.Health, _health),
    "/v2/health/ready": PageCall("ServerReady", messages.Health, _health),
    "/v2/repository/index": PageCall("RepositoryIndex", messages.Index, _index),
    "MODEL": PageCall("ModelMetadata", messages.Metadata, _metadata),
    "MODEL/config": PageCall("ModelConfig", messages.ConfigResponse, _config),
    "MODEL/ready": PageCall("ModelReady", messages.Health, _health),
}
