"""What a refusal in preflight teaches of the server's limits."""

from msgspec.structs import replace

from loadgen.load.excuse import overshoot
from loadgen.model.endpoint import Calibration, Dialect
from loadgen.protocols.limits import least_answer_in, limits_in, wants_longer_answer
from loadgen.server.probe import Solo

# A model that wants a longer answer and does not say how long gets this many times more, up to a limit.
_LIMIT_GROWTH = 4
_ROOM_TO_THINK = 64
_MOST_LEAST_LIMIT = 4096
_OVERSHOOTS = 2  # the next prompt may be further off than this one


def with_longer_limit(dialect: Dialect, refused: Solo) -> Dialect | None:
    said = _refusal(refused)
    asked = refused.request.answer_tokens
    if not wants_longer_answer(said):
        return None
    named = least_answer_in(said) or 0
    if 0 < named < asked:  # so it is about something else
        return None
    if named == asked:  # "greater than"
        named += 1
    least = named if named > asked else max(_ROOM_TO_THINK, asked * _LIMIT_GROWTH)
    if not dialect.least_limit < least <= _MOST_LEAST_LIMIT:
        return None
    return replace(dialect, least_limit=least)


def with_named_limit(calibration: Calibration, refused: Solo, window_stated: bool) -> Calibration | None:
    """A window that the user stated stands, and its refusal is theirs to mend."""
    said = _refusal(refused)
    window, prompt = limits_in(said)
    if window and window < calibration.window and not window_stated:
        return replace(calibration, window=window, window_known=True)
    if prompt and prompt < (calibration.max_prompt or calibration.window):
        return replace(calibration, max_prompt=prompt)
    if over := overshoot(refused.request, said, calibration):
        return replace(calibration, window_known=True, margin=calibration.margin + _OVERSHOOTS * over)
    return None


def _refusal(solo: Solo) -> str:
    """Some servers answer 500 to what they cannot fit."""
    record = solo.record
    return record.said if record.outcome in ("rejected", "server_error") and not record.output_tokens else ""
