"""A request into its route and bytes."""

import msgspec
from msgspec.structs import replace

from loadgen.model.endpoint import Calibration, Dialect
from loadgen.model.request import Request
from loadgen.protocols import bodies
from loadgen.protocols.table import dialect_for, protocol_named

# With any of these the answer may rightly end early, or the user has chosen its length.
_ENDS_EARLY = frozenset(
    {"stop", "stop_words", "stop_token_ids", "end_id", "ignore_eos", "response_format", "tools", "grammar"}
    | {"json_schema", "guided_json", "guided_regex", "guided_choice", "structured_outputs", "guided_grammar"}
    | {
        "sampling_parameters",
        "sampling_param_stop",
        "stop_sequences",
        "format",
        "text",
        *bodies.LIMITS,
        *bodies.MINIMUMS,
    }
)
_EARLY_HANG_UP_S = 0.1  # by then a request has reached the engine, however long its first token takes


def route(dialect: Dialect, stream: bool) -> str:
    return protocol_named(dialect.api).path(dialect, stream)


def route_of(request: Request, dialect: Dialect) -> str:
    """Where an encoded request goes."""
    return route(dialect_for(request, dialect), bool(request.stream))


def encode(request: Request, dialect: Dialect) -> Request:
    """The request with its `body`. One that already has a body is left as it is."""
    if request.body is not None:
        return request
    dialect = dialect_for(request, dialect)
    params = dict(request.params)
    usual = dialect.stream if request.stream is None else request.stream
    protocol = protocol_named(dialect.api)
    stream = bool(params.pop("stream", usual)) and protocol.answers_with != "vectors"
    forced = request.forced and bool(dialect.force_field) and _ENDS_EARLY.isdisjoint(params)
    limit = request.output_tokens and max(request.output_tokens, dialect.least_limit) if protocol.limit_fields else None
    request = replace(request, params=params, stream=stream, forced=forced, output_tokens=limit)
    fields = protocol.build(request, dialect, stream and dialect.decoupled)
    body = {name: value for name, value in fields.items() if value is not None}
    limit = bodies.output_limit(body) if params else request.output_tokens
    return replace(request, body=msgspec.json.encode(body), output_tokens=limit, messages=[], follow_ups=[])


def hang_up_delay(request: Request, idle: Calibration) -> float | None:
    """When to hang up where there is no token to count: by how the idle server kept time."""
    after = request.hang_up_tokens
    if request.hang_up_s is not None or after is None:
        return request.hang_up_s
    if after and request.stream:
        return None
    return round(min(idle.idle_ttft_s / 2, _EARLY_HANG_UP_S) + after * idle.idle_tpot_s, 4)
