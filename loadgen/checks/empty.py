"""An answer with nothing in it."""

from loadgen.checks.check import Answered


def find(answered: Answered) -> str | None:
    if answered.answer.usage.reasoning_tokens and answered.answer.first.finish == "length":
        return None  # it spent its limit on reasoning, which some servers count and do not show
    for choice in answered.choices:
        if not (choice.calls or choice.text.strip() or choice.reasoning.strip()):
            return f"no text, and the finish reason {choice.finish!r}"
    return None
