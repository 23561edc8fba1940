"""How long an answer is, and whether a forced one fell short."""

from loadgen.model.endpoint import Calibration
from loadgen.model.request import Request
from loadgen.protocols.answer import Answer, Choice
from loadgen.text import estimate_tokens

# A forced answer is short below this share of its length, less the slack. An estimate can be far off.
_COUNTED_SHARE = 0.9
_ESTIMATED_SHARE = 0.6
_SLACK_TOKENS = 2  # start and end tokens, which servers count in different ways
_BYTES_PER_TOKEN = 4  # for text with no spaces to count by


def output_tokens(answer: Answer) -> int:
    """Of all of its choices."""
    return answer.usage.output_tokens or max(answer.chunks, sum(map(_estimate, answer.choices.values())))


def _estimate(choice: Choice) -> int:
    """Tokenizers join the marks of JSON, which an estimate for prose would count one by one."""
    prose = estimate_tokens((choice.reasoning + choice.text).decode(errors="replace"))
    return prose + sum(len(call.arguments) for call in choice.calls.values()) // _BYTES_PER_TOKEN


def falls_short(tokens: float, asked: int, counted: bool) -> bool:
    """Whether a forced answer is clearly shorter than asked. `counted`: by the server."""
    share = _COUNTED_SHARE if counted else _ESTIMATED_SHARE
    return tokens < share * asked - _SLACK_TOKENS


def is_short(request: Request, answer: Answer, calibration: Calibration) -> bool:
    asked = request.output_tokens
    if not (calibration.honours_length and request.forced and asked):
        return False
    if answer.usage.output_tokens:
        return falls_short(answer.usage.output_tokens, asked, counted=True)
    return falls_short(max(output_tokens(answer), len(answer.first.text) / _BYTES_PER_TOKEN), asked, counted=False)
