"""When an answer's tokens came. Each choice is timed by itself, since they arrive interleaved."""

from itertools import pairwise

from loadgen.model.record import Record
from loadgen.protocols.answer import Answer, Choice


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
