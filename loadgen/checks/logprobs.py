"""Logprobs that were asked for, and are missing or not numbers."""

from loadgen.checks.check import Answered

_FEWEST_SCORED = 0.5  # of the chunks: a parser may split a token in two, or hold its text back
_SLACK_TOKENS = 2


def find(answered: Answered) -> str | None:
    asked = answered.options.get("logprobs")
    if asked is None or asked is False or answered.options.get("echo"):  # a prompt's first token has none
        return None
    for choice in answered.choices:
        if choice.has_nan:
            return "a logprob is NaN or null"
        if choice.text and not choice.tokens:
            return "there are none"
        chunks = len(choice.stamps) - choice.thoughts
        if choice.text and not choice.calls and choice.scored < _FEWEST_SCORED * chunks - _SLACK_TOKENS:
            return f"{choice.scored} came with {chunks} pieces of text"
    return None
