"""A request into its route and bytes."""

import msgspec
from msgspec.structs import replace

from loadgen.model import Calibration, Dialect, Request
from loadgen.protocols import bodies, openai, triton

# With any of these the answer may rightly end early, or the user has chosen its length.
_ENDS_EARLY = frozenset(
    {"stop", "stop_words", "stop_token_ids", "end_id", "ignore_eos", "response_format", "tools", "grammar"}
    | {"json_schema", "guided_json", "guided_regex", "guided_choice", "structured_outputs", "guided_grammar"}
    | {"sampling_parameters", "sampling_param_stop", *bodies.LIMITS, *bodies.MINIMUMS}
)


def route(dialect: Dialect, stream: bool) -> str:
    if dialect.api == "triton":
        return dialect.root + ("/generate_stream" if stream else "/generate")
    return dialect.root + ("/chat/completions" if dialect.api == "chat" else "/completions")


def encode(request: Request, dialect: Dialect) -> Request:
    """The request with its `body`. One that already has a body is left as it is."""
    if request.body is not None:
        return request
    params = dict(request.params)
    stream = bool(params.pop("stream", dialect.stream if request.stream is None else request.stream))
    forced = request.forced and bool(dialect.force_field) and _ENDS_EARLY.isdisjoint(params)
    request = replace(request, params=params, stream=stream, forced=forced)
    body = (triton if dialect.api == "triton" else openai).build(request, dialect, stream and dialect.decoupled)
    body = {name: value for name, value in body.items() if value is not None}
    limit = bodies.output_limit(body) if params else request.output_tokens
    return replace(request, body=msgspec.json.encode(body), output_tokens=limit, messages=[], follow_ups=[])


def hang_up_delay(request: Request, idle: Calibration) -> float | None:
    """When to hang up where there is no token to count: by how the idle server kept time."""
    after = request.hang_up_tokens
    if request.hang_up_s is not None or after is None or (after and request.stream):
        return request.hang_up_s
    return round(min(idle.idle_ttft_s / 2, 0.1) + after * idle.idle_tpot_s, 4)
