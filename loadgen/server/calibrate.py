"""Learn from the idle server's answers which fields it takes, how it keeps time and how it counts."""

import math

from msgspec.structs import replace

from loadgen.model.endpoint import Calibration, Dialect
from loadgen.protocols.faults import is_internal
from loadgen.server.probe import CONTROL_WORDS, Solo

CONTROL_TOKENS = 16  # far more than "yes" takes, so a forced answer shows
# The share of its limit that a full answer has, by the server's count or by an estimate.
_FULL_COUNTED = 0.9
_FULL_ESTIMATED = 0.7
# No tokenizer makes fewer or more tokens of a common word. Outside this, its counts do not follow the prompt.
_FEWEST_TOKENS_PER_WORD = 0.5
_MOST_TOKENS_PER_WORD = 4
_FIRST_WORD_SLACK = 2  # it has no space before it, and may be two or three tokens
_SIGMAS = 4  # one prompt in 30,000 is further above its expected count
_MOST_ASSUMED_VARIANCE = 0.5  # of a word's cost, as in a vocabulary of only 4,096 tokens


def settles(dialect: Dialect, answer: Solo) -> bool:
    """Whether the search for a richer spelling ends here: it works, or the server has failed outright."""
    record = answer.record
    if record.outcome in ("rejected", "server_error") and not (record.output_tokens or is_internal(record.said)):
        return False
    return not answer.ok or not dialect.force_field or is_full(answer)


def with_idle_times(calibration: Calibration, answer: Solo) -> Calibration:
    record = answer.record
    if not answer.request.answer_tokens:  # no probe can be made shorter than this
        return replace(calibration, idle_ttft_s=(record.latency_ms or 0) / 1000, idle_tpot_s=0.0)
    spread_ms = (record.latency_ms or 0) / answer.request.answer_tokens  # for an answer that was not streamed
    return replace(
        calibration, idle_ttft_s=(record.ttft_ms or spread_ms) / 1000, idle_tpot_s=(record.tpot_ms or spread_ms) / 1000
    )


def with_counts(calibration: Calibration, control: Solo, ruler: Solo) -> Calibration:
    """Two counted prompts give the template's overhead and the tokens in a word."""
    control_tokens = control.record.input_tokens or 0
    tokens = ruler.record.input_tokens or 0
    words = ruler.request.input_tokens
    added = words - CONTROL_WORDS
    ratio = (tokens - control_tokens) / added
    if not _FEWEST_TOKENS_PER_WORD <= ratio <= _MOST_TOKENS_PER_WORD:
        return calibration
    if abs(tokens - control_tokens - added) <= _FIRST_WORD_SLACK:
        return replace(calibration, overhead=max(0, control_tokens - CONTROL_WORDS, tokens - words))
    return replace(calibration, tokens_per_word=round(ratio, 4), overhead=max(0, round(tokens - words * ratio)))


def with_margin(calibration: Calibration, rulers: list[Solo], longest: int) -> Calibration:
    """With no tokenizer to ask, how far the rulers' counts scatter says how far a prompt's can be off."""
    sizes = [(ruler.request.input_tokens, (ruler.record.input_tokens or 0) - calibration.overhead) for ruler in rulers]
    if all(abs(tokens - words) <= _FIRST_WORD_SLACK for words, tokens in sizes):
        return replace(calibration, margin=max(calibration.margin, _FIRST_WORD_SLACK))
    measured = sum(words for words, _ in sizes)
    ratio = sum(tokens for _, tokens in sizes) / measured
    scatter = sum((tokens - words * ratio) ** 2 / words for words, tokens in sizes) / (len(sizes) - 1)
    # So few rulers can agree by luck. Words that cost extra vary at least about as much as they cost.
    variance = max(scatter, min(abs(ratio - 1), _MOST_ASSUMED_VARIANCE))
    prompt_words = longest / ratio
    deviation = math.sqrt(variance * prompt_words * (1 + prompt_words / measured))  # the ratio is unsure too
    margin = math.ceil(_SIGMAS * deviation) + _FIRST_WORD_SLACK
    return replace(calibration, tokens_per_word=round(ratio, 4), margin=max(calibration.margin, margin))


def follows_prompt(control: Solo, longer: Solo) -> bool:
    """Whether the server's counts grow with the prompt. Some give a constant."""
    added = (longer.record.input_tokens or 0) - (control.record.input_tokens or 0)
    return added >= _FEWEST_TOKENS_PER_WORD * (longer.request.input_tokens - CONTROL_WORDS)


def is_full(answer: Solo) -> bool:
    share = _FULL_COUNTED if answer.record.counted_by_server else _FULL_ESTIMATED
    return (answer.record.output_tokens or 0) >= answer.request.answer_tokens * share
