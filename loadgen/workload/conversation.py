"""Later turns, which carry the server's real answers."""

from msgspec.structs import replace

from loadgen.model import Calibration, FollowUp, Json, Record, Request
from loadgen.text import estimate_tokens
from loadgen.workload.synthetic import usable_window

_TURN_OVERHEAD = 12  # role markers around an answer and the next question, at most


class Conversation:
    def __init__(self, first: Request, calibration: Calibration) -> None:
        self._last = first
        self._calibration = calibration
        self._question = first.messages, first.input_tokens - calibration.overhead
        self._history: list[tuple[list[Json], int]] = []

    def next_turn(self, follow_up: FollowUp, answer: str, record: Record) -> Request:
        """As chat clients do, it forgets the oldest exchanges when the window is full."""
        overhead, window = self._calibration.overhead, usable_window(self._calibration)
        # An answer can count longer when it is read back in than it did coming out.
        answered = max(record.output_tokens or 0, estimate_tokens(answer) * self._calibration.tokens_per_word)
        asked, tokens = self._question
        if record.input_tokens:
            tokens = max(tokens, record.input_tokens - overhead - sum(size for _, size in self._history))
        exchange = [*asked, {"role": "assistant", "content": answer}]
        self._history.append((exchange, tokens + round(answered * 1.1) + _TURN_OVERHEAD))
        self._question = [{"role": "user", "content": follow_up.text}], follow_up.input_tokens - overhead
        while (total := follow_up.input_tokens + sum(size for _, size in self._history)) + min(
            follow_up.output_tokens, window // 4
        ) > window and self._history:
            self._history.pop(0)
        self._last = replace(
            self._last,
            turn=self._last.turn + 1,
            messages=[*(message for messages, _ in self._history for message in messages), *self._question[0]],
            input_tokens=total,
            output_tokens=max(1, min(follow_up.output_tokens, window - total)),
        )
        return self._last
