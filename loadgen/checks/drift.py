"""A canary's answer that is not what the idle server gave."""

from loadgen.checks.check import Answered
from loadgen.checks.departure import is_beyond_rounding

_SHOWN = 80  # characters of each


def find(answered: Answered) -> str | None:
    idle = answered.idle
    if not idle:
        return None
    text = answered.answer.first.said
    if not is_beyond_rounding(idle, text):
        return None
    return f"{text[:_SHOWN]!r} instead of {idle.text[:_SHOWN]!r}"
