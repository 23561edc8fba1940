"""How a prompt and its answer share the context window."""

from loadgen.model.endpoint import Calibration

# Where words are not exactly tokens, counts are only near, so a request keeps clear of the edge.
_SAFE_SHARE = 0.99
_SAFE_TOKENS = 2
_ANSWER_PARTS = 4  # a prompt gives up at most a quarter of the window, so that it stays a long prompt


def usable_window(calibration: Calibration) -> int:
    return _within(calibration.window, calibration)


def longest_prompt(calibration: Calibration) -> int:
    longest = usable_window(calibration) - 1  # the answer needs a token
    if calibration.max_prompt:
        return min(longest, _within(calibration.max_prompt, calibration))
    return longest


def _within(limit: int, calibration: Calibration) -> int:
    if calibration.tokens_per_word == 1 or calibration.word_costs:
        return limit - calibration.margin
    return min(int(limit * _SAFE_SHARE) - _SAFE_TOKENS, limit - calibration.margin)


def answer_room(wanted: int, window: int) -> int:
    """The tokens that a prompt which is too long leaves free for an answer of `wanted`."""
    return min(wanted, window // _ANSWER_PARTS)


def answer_that_fits(wanted: int, prompt_tokens: int, window: int) -> int:
    """At least one token, since servers refuse a limit of 0."""
    return max(1, min(wanted, window - prompt_tokens))
