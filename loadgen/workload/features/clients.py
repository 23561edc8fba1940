"""Features that change how a client sends a request and reads the answer, or where it sends it."""

from loadgen.protocols.table import PROTOCOLS, protocol_named
from loadgen.units import plural
from loadgen.workload.features.feature import Feature, Option, RequestDraft, Scope

_AT_ONCE_S = 0.002  # the request has been sent, and the engine has hardly seen it
_TOKENS_AFTER_DISCONNECT = 40  # the answer must still be running when the server notices
_READ_PAUSES_S = (0.1, 0.4)
_MOST_ADAPTERS = 8  # the server may have to load each one
_DISCONNECTS = {
    "queued": "a client disconnect right after sending",
    "prefill": "a client disconnect before the first token",
    "mid-stream": "a client disconnect in mid-answer",
    "together": "a client disconnect at a fixed time",
}


def _disconnect_options(scope: Scope) -> list[Option]:
    """Each value is the number of tokens that the client waits for."""
    during_answer = [("mid-stream", 1), ("mid-stream", 8), ("together", 4)]
    return [("queued", 0), ("prefill", 0), *(during_answer if scope.generates else ())]


def _disconnect(draft: RequestDraft, variant: str, tokens: int) -> None:
    idle = draft.scope.endpoint.calibration
    draft.answer = max(draft.answer, min(tokens + _TOKENS_AFTER_DISCONNECT, draft.scope.long_answer - 1))
    draft.brief = False
    if variant == "together":  # all such clients of a wave leave at one moment, whenever each one started
        moment_s = 2 * (idle.idle_ttft_s + tokens * idle.idle_tpot_s)
        draft.hang_up_s = round(max(_AT_ONCE_S, moment_s - draft.at), 4)
        return
    draft.hang_up_tokens = tokens
    if variant == "queued":
        draft.hang_up_s = _AT_ONCE_S


def _describe_disconnect(draft: RequestDraft, variant: str, tokens: int) -> str:
    if variant == "mid-stream":
        return f"a client disconnect after {plural(tokens, 'token')}"
    if variant == "together":
        return f"a client disconnect at {1000 * (draft.at + (draft.hang_up_s or 0)):,.0f} ms"
    return _DISCONNECTS[variant]


CANCEL = Feature(
    "cancel",
    "a client disconnect",
    _disconnect_options,
    _disconnect,
    describe=_describe_disconnect,
    variant_label=_DISCONNECTS.get,
    leaves_state_after=1,
)


def _if_streaming(scope: Scope, options: list[Option]) -> list[Option]:
    return options if scope.endpoint.dialect.stream else []


def _pause_reading(draft: RequestDraft, variant: str, seconds: float) -> None:
    draft.read_pause_s = seconds


SLOW_READER = Feature(
    "slow-reader",
    "a client that reads slowly",
    lambda scope: _if_streaming(scope, [("pause", seconds) for seconds in _READ_PAUSES_S]),
    _pause_reading,
    describe=lambda draft, variant, seconds: f"a client that stops reading for {seconds} s",
    why_missing="answers are not streamed",
    clashes=("unstreamed",),
)


def _turn_off_streaming(draft: RequestDraft, variant: str, value: None) -> None:
    draft.stream = False


UNSTREAMED = Feature(
    "unstreamed",
    "streaming turned off",
    lambda scope: _if_streaming(scope, [("unstreamed", None)]),
    _turn_off_streaming,
    why_missing="no answer is streamed anyway",
)

# Only a whole wave can be a burst, so `table.features_in` detects it.
BURST = Feature("burst", "many requests at the same instant", detect=lambda spec, scope: False)


def _use_adapter(draft: RequestDraft, field: str, name: str) -> None:
    draft.params[field] = name
    draft.adapter = name


MODELS = Feature(
    "models",
    "a LoRA adapter",
    lambda scope: [("model", name) for name in scope.endpoint.adapters[:_MOST_ADAPTERS]],
    _use_adapter,
    variant_label=lambda variant: "a LoRA adapter in `model`",
    why_missing="the server lists no adapter of this model",
)


def _other_apis(scope: Scope) -> list[Option]:
    usual = scope.protocol
    return [("api", other.name) for other in PROTOCOLS if other.family == usual.family and other is not usual]


def _use_api(draft: RequestDraft, variant: str, name: str) -> None:
    draft.protocol = protocol_named(name)


APIS = Feature(
    "apis",
    "both chat and completions routes",
    _other_apis,
    _use_api,
    describe=lambda draft, variant, name: f"the route {protocol_named(name).example_path}",
    why_missing="no other route takes the same requests",
)
