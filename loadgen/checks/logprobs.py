"""Logprobs that were asked for, and are missing or not numbers."""

from loadgen.checks.check import Answered


def find(answered: Answered) -> str | None:
    asked = answered.options.get("logprobs")
    if asked is None or asked is False or answered.options.get("echo"):  # a prompt's first token has none
        return None
    for choice in answered.choices:
        if choice.has_nan:
            return "a logprob is NaN or null"
        if choice.text and not choice.tokens:
            return "there are none"
    return None
