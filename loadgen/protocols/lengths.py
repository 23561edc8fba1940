"""Counts the tokens of an answer, and decides whether one with a forced length fell short."""

from loadgen.model.endpoint import Calibration
from loadgen.model.request import Request
from loadgen.protocols.answer import Answer, Choice
from loadgen.text import estimate_tokens

# A forced answer is short below this share of its length, less the slack. An estimate can be far off.
_COUNTED_SHARE = 0.9
_ESTIMATED_SHARE = 0.6
_SLACK_TOKENS = 2  # start and end tokens, which servers count in different ways
_BYTES_PER_TOKEN = 4  # for text with no spaces to count by
_AT_LIMIT = "length"  # the finish reason of an answer that claims to have run out of room


def output_tokens(answer: Answer) -> int:
    """Return the tokens of all choices, by the server's count or else by an estimate."""
    return answer.usage.output_tokens or max(answer.chunks, sum(map(_estimate, answer.choices.values())))


def _estimate(choice: Choice) -> int:
    """Estimate a choice's tokens. Tool calls go by their size, since tokenizers join the punctuation of JSON."""
    prose = estimate_tokens((choice.reasoning + choice.text).decode(errors="replace"))
    return prose + sum(len(call.arguments) for call in choice.calls.values()) // _BYTES_PER_TOKEN


def falls_short(tokens: float, asked: int, counted: bool) -> bool:
    """True if a forced answer is clearly shorter than asked. `counted` says that the server counted `tokens`."""
    share = _COUNTED_SHARE if counted else _ESTIMATED_SHARE
    return tokens < share * asked - _SLACK_TOKENS


def is_short(request: Request, answer: Answer, calibration: Calibration) -> bool:
    """True if the request forced a length, the idle server honours that, and this answer fell short."""
    asked = request.output_tokens
    if not (calibration.honours_length and request.forced and asked):
        return False
    if calibration.may_stop_early and answer.first.finish != _AT_LIMIT:
        return False
    return lacks_tokens(request, answer, calibration) and not _may_fill_window(answer, calibration)


def lacks_tokens(request: Request, answer: Answer, calibration: Calibration) -> bool:
    """True if the answer is clearly below its limit, although the context window had room."""
    asked = request.answer_tokens
    if counted := answer.usage.output_tokens:
        # Every word takes a token, so a count below the words is a wrong count, and no sign of a short answer.
        seen = max(counted, len(answer.first.text.split()))
        return falls_short(seen, asked, counted=True) and not _fills_window(answer, calibration)
    tokens = output_tokens(answer)
    # More words than events would mean that the server has begun to join tokens, as some do under load.
    if calibration.event_is_token and request.stream and tokens == answer.chunks:
        return falls_short(tokens, asked, counted=True)
    return falls_short(max(tokens, len(answer.first.text) / _BYTES_PER_TOKEN), asked, counted=False)


def _fills_window(answer: Answer, calibration: Calibration) -> bool:
    """True if the prompt and the answer fill the context window, by the server's own count."""
    return calibration.window_known and _counted_tokens(answer) >= calibration.window - _SLACK_TOKENS


def _may_fill_window(answer: Answer, calibration: Calibration) -> bool:
    """True if the answer may have hit an unknown context window, beyond the largest request of preflight."""
    if calibration.window_known or answer.first.finish != _AT_LIMIT:
        return False
    return 0 < calibration.proven_tokens <= _counted_tokens(answer)


def _counted_tokens(answer: Answer) -> int:
    return (answer.usage.input_tokens or 0) + (answer.usage.output_tokens or 0) // len(answer.choices)
