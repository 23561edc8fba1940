"""When an answer's tokens came. Each choice is timed by itself, since they arrive interleaved."""

from itertools import pairwise

from loadgen.model.record import LONG_STREAM, QUICKEST_TOKEN_MS, TOGETHER_MS, Record
from loadgen.protocols.answer import Answer, Choice

_TOGETHER_S = TOGETHER_MS / 1000
_CHUNKS_LOOKED_AT = 32  # so that a long answer costs no more than a short one
_CHUNKS_PER_BREAK = 12  # a proxy's buffer holds more than this, and an engine's step makes fewer
_SHORTEST_HOLD_MS = 30  # below this, a wait may be only the machine's scheduling


def time_tokens(record: Record, answer: Answer, start: float) -> None:
    choices = [choice for choice in answer.choices.values() if choice.stamps]
    if not choices:
        return
    record.ttft_ms = round((min(choice.stamps[0] for choice in choices) - start) * 1000, 3)
    if answered := [choice.first_answer_at for choice in choices if choice.first_answer_at is not None]:
        record.first_answer_ms = round((min(answered) - start) * 1000, 3)
    record.tpot_ms = _tpot_ms(choices, record.output_tokens or 0, answer.usage.reasoning_tokens or 0)


def token_gaps(answer: Answer) -> list[float]:
    return [
        (later - earlier) * 1000 for choice in answer.choices.values() for earlier, later in pairwise(choice.stamps)
    ]


def is_bunched(record: Record, answer: Answer, unbatched: int | None = None) -> bool:
    """Whether its tokens arrived together, after a wait in which they could have been made. A batch shows nothing."""
    stamps = answer.first.stamps[:_CHUNKS_LOOKED_AT][:unbatched]
    if len(stamps) < LONG_STREAM:
        return False
    breaks = sum(later - earlier > _TOGETHER_S for earlier, later in pairwise(stamps))
    if breaks > len(stamps) // _CHUNKS_PER_BREAK:
        return False
    return (record.latency_ms or 0.0) >= max(_SHORTEST_HOLD_MS, len(answer.first.stamps) * QUICKEST_TOKEN_MS)


def _tpot_ms(choices: list[Choice], tokens: int, reasoning_tokens: int) -> float | None:
    """Reasoning may be hidden or only summarised. Where it was counted and did not all stream, it is left out."""
    skips = [0] * len(choices)
    if 2 * sum(choice.thoughts for choice in choices) < reasoning_tokens <= tokens:
        tokens -= reasoning_tokens
        skips = [choice.thoughts for choice in choices]
    timed = [choice.stamps[skip:] for choice, skip in zip(choices, skips, strict=True)]
    spans = [stamps[-1] - stamps[0] for stamps in timed if len(stamps) > 1]
    steps = tokens - len(choices)
    if not spans or steps < 1:
        return None
    return round(sum(spans) * 1000 / steps, 4)
