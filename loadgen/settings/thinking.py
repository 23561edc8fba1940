"""`--think-time`, as a sender takes it."""

from loadgen.model.think import ThinkTime
from loadgen.settings.spans import parse_think_time


def think_time_of(text: str | None) -> ThinkTime | None:
    """None where nobody pauses, as with `0s`."""
    if not text:
        return None
    think = ThinkTime(*parse_think_time(text))
    return think if think.high else None
