"""Token counts that contradict the request, the stream or each other."""

from loadgen.checks.check import Answered
from loadgen.model.request import Request
from loadgen.protocols.answer import Answer, Usage

_SLACK_TOKENS = 2  # start and end tokens, which servers count in different ways
_FEWEST_COUNTED = 0.7  # of the chunks: a parser may split a token in two
_MOST_TOKENS_A_BYTE = 2  # no tokenizer needs more than one, but some tokens are never shown
# How far a prompt's count may be from the length that it was built for. Where that is a guess, twice or half.
_PROMPT_FACTOR = 1.25
_GUESSED_FACTOR = 3.0
_TEMPLATE_TOKENS = 16
_EARLY_SHARE = 0.5  # of the limit. Hidden reasoning may take some of it and not be counted.


def find(answered: Answered) -> str | None:
    answer = answered.answer
    return _of_output(answered, answer) or _of_input(answered.request, answer.usage) or _of_sums(answer.usage)


def find_early_limit(answered: Answered) -> str | None:
    """A full window, or a cap of the server's own, gives the same when idle."""
    answer = answered.answer
    counted = answer.usage.output_tokens
    allowed = answered.request.answer_tokens
    if counted and answer.first.finish == "length" and counted + _SLACK_TOKENS < _EARLY_SHARE * allowed:
        return f"it ended at its limit after {counted} of {allowed} tokens"
    return None


def _of_output(answered: Answered, answer: Answer) -> str | None:
    counted = answer.usage.output_tokens
    if counted is None:
        return None
    choices = answered.choices
    shown = counted - (answer.usage.reasoning_tokens or 0)  # some leave reasoning out of the limit
    allowed = answered.request.answer_tokens * len(choices)
    if allowed and shown > allowed + _SLACK_TOKENS * len(choices):
        return f"{counted} tokens were counted, where {allowed} were allowed"
    # A chunk takes a token, and so does a word.
    chunks = sum(max(len(choice.stamps), len(bytes(choice.text).split())) for choice in choices)
    if chunks and (not counted or counted < _FEWEST_COUNTED * chunks - _SLACK_TOKENS):
        return f"{counted} tokens were counted, and at least {chunks} came"
    size = answer.chunks + sum(len(text.encode()) for text in answered.texts)
    if chunks and shown > _MOST_TOKENS_A_BYTE * size + _TEMPLATE_TOKENS:
        return f"{counted} tokens were counted, far more than the text holds"
    return None


def _of_input(request: Request, usage: Usage) -> str | None:
    counted = usage.input_tokens
    if counted is None:
        return None
    built = request.input_tokens
    guessed = request.has_own_prompt or request.estimated or request.turn
    guessed = guessed or request.api is not None  # only one protocol's template was measured
    factor = _GUESSED_FACTOR if guessed else _PROMPT_FACTOR
    too_few = counted < built / factor - _TEMPLATE_TOKENS
    too_many = not guessed and counted > built * factor + _TEMPLATE_TOKENS  # a user's own may hold images or tools
    if too_few or too_many or not counted:
        return f"a prompt of {built} tokens was counted as {counted}"
    return None


def _of_sums(usage: Usage) -> str | None:
    if usage.input_tokens is None:
        return None
    if (usage.cached_tokens or 0) > usage.input_tokens:
        return f"{usage.cached_tokens} of {usage.input_tokens} prompt tokens were cached"
    both = usage.input_tokens + (usage.output_tokens or 0)
    if usage.total_tokens not in (None, both, both + (usage.reasoning_tokens or 0)):
        return f"the total is {usage.total_tokens}, and its parts make {both}"
    return None
