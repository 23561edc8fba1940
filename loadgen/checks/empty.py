"""An answer with nothing in it."""

from loadgen.checks.check import Answered


def find(answered: Answered) -> str | None:
    for choice in answered.choices:
        if not (choice.calls or choice.text.strip() or choice.reasoning.strip()):
            return f"no text, and the finish reason {choice.finish!r}"
    return None
