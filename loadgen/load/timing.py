"""When an answer's tokens came. Each choice is timed by itself, since they arrive interleaved."""

from itertools import pairwise

from loadgen.model.endpoint import Calibration
from loadgen.model.record import LONG_STREAM, Record
from loadgen.protocols.answer import Answer, Choice

_TOGETHER_S = 0.0002  # chunks this close were not made one after the other
_CHUNKS_LOOKED_AT = 32  # so that a long answer costs no more than a short one
_CHUNKS_PER_BREAK = 12  # a proxy's buffer holds more than this, and an engine's step makes fewer
_QUICKEST_TOKEN_S = 0.001  # a shorter wait for each token hides nothing worth measuring
_SHORTEST_HOLD_S = 0.03  # below this, a wait may be only the machine's scheduling
_IDLE_TOKENS = 16  # of the answer that preflight timed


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


def is_bunched(record: Record, answer: Answer, idle: Calibration) -> bool:
    """Whether its tokens arrived together, after a wait in which they could have been made."""
    stamps = answer.first.stamps[:_CHUNKS_LOOKED_AT]
    if len(stamps) < LONG_STREAM:
        return False
    breaks = sum(later - earlier > _TOGETHER_S for earlier, later in pairwise(stamps))
    if breaks > len(stamps) // _CHUNKS_PER_BREAK:
        return False
    tokens = len(answer.first.stamps)
    waited_s = (record.latency_ms or 0.0) / 1000
    return waited_s >= max(_SHORTEST_HOLD_S, tokens * _QUICKEST_TOKEN_S) and not _is_instant(idle, tokens, waited_s)


def _is_instant(idle: Calibration, tokens: int, waited_s: float) -> bool:
    """Whether the server's tokens take no time: the idle answer came at once, or in the same time as this one."""
    if not idle.honours_length or idle.idle_tpot_s >= _QUICKEST_TOKEN_S:
        return False
    same_wait = abs(waited_s - idle.idle_ttft_s) < abs(tokens - _IDLE_TOKENS) * _QUICKEST_TOKEN_S
    return idle.idle_ttft_s < _SHORTEST_HOLD_S or same_wait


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
