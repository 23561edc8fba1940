"""Later turns, which carry the server's real answers."""

from typing import NamedTuple

from msgspec.structs import replace

from loadgen.model.endpoint import Calibration
from loadgen.model.format import Json
from loadgen.model.record import Record
from loadgen.model.request import FollowUp, Request
from loadgen.text import estimate_tokens
from loadgen.workload.window import answer_room, answer_that_fits, longest_prompt, usable_window

_TURN_OVERHEAD = 12  # role markers around an answer and the next question, at most
_REREAD_GROWTH = 1.1  # an answer can count longer when it is read back in than it did coming out


class _Passage(NamedTuple):
    """Some messages, and their length without the chat template's own tokens."""

    messages: list[Json]
    tokens: int


class Conversation:
    def __init__(self, first: Request, calibration: Calibration) -> None:
        self._last = first
        self._calibration = calibration
        self._question = _Passage(first.messages, first.input_tokens - calibration.overhead)
        self._history: list[_Passage] = []  # each a question with its answer

    def next_turn(self, follow_up: FollowUp, answer: str, record: Record) -> Request:
        window = usable_window(self._calibration)
        self._remember(answer, record)
        room = min(window - answer_room(follow_up.output_tokens, window), longest_prompt(self._calibration))
        self._forget_beyond(room - follow_up.input_tokens)
        asked = {"role": "user", "content": follow_up.text}
        self._question = _Passage([asked], follow_up.input_tokens - self._calibration.overhead)
        input_tokens = follow_up.input_tokens + self._history_tokens()
        self._last = replace(
            self._last,
            turn=self._last.turn + 1,
            messages=self._messages(),
            input_tokens=input_tokens,
            output_tokens=answer_that_fits(follow_up.output_tokens, input_tokens, window),
        )
        return self._last

    def _remember(self, answer: str, record: Record) -> None:
        """Of our count and the server's it takes the larger: too low a count would overflow the window."""
        question_tokens = self._question.tokens
        if record.input_tokens:
            counted = record.input_tokens - self._calibration.overhead - self._history_tokens()
            question_tokens = max(question_tokens, counted)
        estimated = estimate_tokens(answer) * self._calibration.tokens_per_word
        answer_tokens = max(record.output_tokens or 0, estimated)
        messages = [*self._question.messages, {"role": "assistant", "content": answer}]
        tokens = question_tokens + round(answer_tokens * _REREAD_GROWTH) + _TURN_OVERHEAD
        self._history.append(_Passage(messages, tokens))

    def _forget_beyond(self, room: int) -> None:
        """As chat clients do, it forgets the oldest exchanges when the window is full."""
        while self._history and self._history_tokens() > room:
            self._history.pop(0)

    def _history_tokens(self) -> int:
        return sum(exchange.tokens for exchange in self._history)

    def _messages(self) -> list[Json]:
        messages: list[Json] = []
        for exchange in self._history:
            messages += exchange.messages
        return messages + self._question.messages
