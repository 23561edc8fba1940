"""How clients behave."""

from loadgen.protocols.table import PROTOCOLS, protocol_named
from loadgen.workload.features.feature import Feature, Option, RequestDraft, Scope

# How clients behave.


_AT_ONCE_S = 0.002  # the request is on the wire, and the engine has hardly seen it
_AFTER_HANG_UP = 40  # tokens: the answer must still be going when the server notices
_PAUSES_S = (0.1, 0.4)


def _hang_ups(scope: Scope) -> list[Option]:
    """Each value is the tokens that it waits for, or their time."""
    midway = [("mid-stream", 1), ("mid-stream", 8), ("together", 4)]
    return [("queued", 0), ("prefill", 0), *(midway if scope.generates else ())]


def _hang_up(draft: RequestDraft, variant: str, tokens: int) -> None:
    idle = draft.scope.endpoint.calibration
    draft.answer = max(draft.answer, min(tokens + _AFTER_HANG_UP, draft.scope.long_answer - 1))
    draft.brief = False
    if variant == "together":  # at one moment of the wave, whenever each was sent
        moment_s = 2 * (idle.idle_ttft_s + tokens * idle.idle_tpot_s)
        draft.hang_up_s = round(max(_AT_ONCE_S, moment_s - draft.at), 4)
        return
    draft.hang_up_tokens = tokens
    if variant == "queued":
        draft.hang_up_s = _AT_ONCE_S


def _pause(draft: RequestDraft, variant: str, seconds: float) -> None:
    draft.read_pause_s = seconds


def _unstream(draft: RequestDraft, variant: str, value: None) -> None:
    draft.stream = False


def _if_streaming(scope: Scope, variants: list[Option]) -> list[Option]:
    return variants if scope.endpoint.dialect.stream else []


CANCEL = Feature("cancel", _hang_ups, _hang_up, leaves_state_after=1)
SLOW_READER = Feature(
    "slow-reader",
    lambda scope: _if_streaming(scope, [("pause", seconds) for seconds in _PAUSES_S]),
    _pause,
    clashes=("unstreamed",),
)
UNSTREAMED = Feature("unstreamed", lambda scope: _if_streaming(scope, [("unstreamed", None)]), _unstream)
# A whole wave has it, and no single request.
BURST = Feature("burst", shows_in=lambda spec, scope: False)


# Other ways into the same engine.


_MOST_ADAPTERS = 8  # each may have to be loaded


def _adapters(scope: Scope) -> list[Option]:
    return [("model", name) for name in scope.endpoint.adapters[:_MOST_ADAPTERS]]


def _name_model(draft: RequestDraft, field: str, name: str) -> None:
    draft.params[field] = name
    draft.adapter = name


def _siblings(scope: Scope) -> list[Option]:
    own = scope.protocol
    return [("api", other.name) for other in PROTOCOLS if other.family == own.family and other is not own]


def _reroute(draft: RequestDraft, variant: str, name: str) -> None:
    draft.protocol = protocol_named(name)


MODELS = Feature("models", _adapters, _name_model)
APIS = Feature("apis", _siblings, _reroute)
