"""Other ways into the same engine."""

from loadgen.protocols.table import PROTOCOLS, protocol_named
from loadgen.workload.features.feature import Draft, Feature, Scope, Variant

_MOST_ADAPTERS = 8  # each may have to be loaded


def _adapters(scope: Scope) -> list[Variant]:
    return [("model", name) for name in scope.endpoint.adapters[:_MOST_ADAPTERS]]


def _name_model(draft: Draft, field: str, name: str) -> None:
    draft.params[field] = name
    draft.adapter = name


def _siblings(scope: Scope) -> list[Variant]:
    own = scope.protocol
    return [("api", other.name) for other in PROTOCOLS if other.family == own.family and other is not own]


def _reroute(draft: Draft, way: str, name: str) -> None:
    draft.protocol = protocol_named(name)


MODELS = Feature("models", _adapters, _name_model)
APIS = Feature("apis", _siblings, _reroute)
