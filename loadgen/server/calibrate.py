"""Learn from the idle server's answers which fields it takes, how it keeps time and how it counts."""

from msgspec.structs import replace

from loadgen.model.endpoint import Calibration, Dialect
from loadgen.protocols.table import protocol_named
from loadgen.server.probe import CONTROL_WORDS, Solo

CONTROL_TOKENS = 16  # far more than "yes" takes, so a forced answer shows
_FORCES = ("vllm", "llamacpp", "sglang", "tensorrt_llm", "triton", "loadgen")  # by their own source
# The share of its limit that a full answer has, by the server's count or by an estimate.
_FULL_COUNTED = 0.9
_FULL_ESTIMATED = 0.7
# No tokenizer makes fewer or more tokens of a common word. Outside this, its counts do not follow the prompt.
_FEWEST_TOKENS_PER_WORD = 0.5
_MOST_TOKENS_PER_WORD = 4
_FIRST_WORD_SLACK = 2  # it has no space before it, and may be two or three tokens


def settles(dialect: Dialect, answer: Solo) -> bool:
    """Whether the search for a richer spelling ends here: it works, or the server has failed outright."""
    record = answer.record
    if record.outcome in ("rejected", "server_error") and not record.output_tokens:
        return False
    return not answer.ok or not dialect.force_field or _is_full(answer)


def honours_length(dialect: Dialect, plain: Solo, forced: Solo) -> bool:
    """A model that ran to the limit unforced proves little: base and reasoning models do that anyway."""
    if not (dialect.force_field and _is_full(forced)):
        return False
    talks_on = _is_full(plain) and (protocol_named(dialect.api).talks_on or forced.reasoned)
    return dialect.server in _FORCES or not talks_on


def with_idle_times(calibration: Calibration, answer: Solo) -> Calibration:
    record = answer.record
    spread_ms = (record.latency_ms or 0) / CONTROL_TOKENS  # for an answer that was not streamed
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


def _is_full(answer: Solo) -> bool:
    share = _FULL_COUNTED if answer.record.counted_by_server else _FULL_ESTIMATED
    return (answer.record.output_tokens or 0) >= CONTROL_TOKENS * share
