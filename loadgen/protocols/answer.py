"""What has arrived of one answer."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from loadgen.model.request import Request
from loadgen.protocols.faults import Fault

_MOST_TOKENS = 1 << 31  # a count above this is a sentinel or an overflow
_UNLIMITED_TOKENS = 65_536  # stands in for the limit of a request that has none
# An honest answer has less text than this, with any echo of its prompt. A token is rarely above 20 bytes.
_LEAST_ROOM = 4 << 20
_BYTES_PER_TOKEN = 128
_TEXT_KEPT = 1 << 20  # so that a thousand endless answers do not fill the memory first
_MOST_CHOICES = 1024  # above any server's limit on `n`
_LOGPROBS_KEPT = 64  # only the start of an answer is ever compared with another
_FRAMING_CHUNKS = 4  # empty events that open or close an answer, and stand for no token


class Token(NamedTuple):
    """One step of an answer that came with logprobs."""

    text: str
    logprob: float | None  # None where the server wrote NaN or null
    rivals: dict[str, float]  # the likeliest tokens at this step, with itself


@dataclass
class ToolCall:
    name: str = ""
    arguments: bytearray = field(default_factory=bytearray)
    id: str = ""  # the server's, by which a result names its call


class Choice:
    """One of the `n` completions of an answer. Each is timed and finished by itself."""

    def __init__(self) -> None:
        self.stamps = array("d")  # when each chunk with text arrived
        self.thoughts = 0  # how many of those were reasoning
        self.first_answer_at: float | None = None
        self.silent = 0  # chunks with no text
        self.text = bytearray()
        self.reasoning = bytearray()
        self.calls: dict[int, ToolCall] = {}
        self.tokens: list[Token] = []  # the first ones
        self.scored = 0  # all the tokens that came with a logprob
        self.has_nan = False
        self.finish: str | None = None

    @property
    def begun(self) -> bool:
        return bool(self.stamps or self.silent or self.finish)

    @property
    def said(self) -> str:
        """Its content. One that only called a tool has said its arguments, and one that only reasoned has said that."""
        text = self.text or b"".join(call.arguments for call in self.calls.values()) or self.reasoning
        return text.decode(errors="replace")

    def add_tokens(self, tokens: list[Token]) -> None:
        self.scored += len(tokens)
        self.has_nan |= any(token.logprob is None for token in tokens)
        self.tokens += tokens[: _LOGPROBS_KEPT - len(self.tokens)]


class Usage(NamedTuple):
    """What the server counted."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    total_tokens: int | None = None


class Answer:
    needs_finish = True  # without a finish reason, it was cut short

    def __init__(self, request: Request) -> None:
        self.first = Choice()
        self.choices = {0: self.first}
        self.chunks = 0  # events that carried a token, even one with no text
        self.progress_at: float | None = None
        self.done = False
        self.fault: Fault | None = None
        self.usage = Usage()
        self.limit = request.output_tokens or _UNLIMITED_TOKENS
        self.room = _LEAST_ROOM + _BYTES_PER_TOKEN * self.limit + len(request.body or b"")  # bytes of text left

    def read(self, data: bytes, at: float) -> bool:
        """Take one event or a whole body. False if it is JSON of some other protocol."""
        raise NotImplementedError

    def choice(self, index: int) -> Choice:
        index = min(abs(index), _MOST_CHOICES)
        if index not in self.choices:
            self.choices[index] = Choice()
            self.room += _BYTES_PER_TOKEN * self.limit
        return self.choices[index]

    def add(self, choice: Choice, text: str, at: float, into: bytearray | None = None) -> None:
        """`into` is where text that is not the content goes."""
        data = text.encode()
        self.chunks += 1
        self.progress_at = at
        self.room -= len(data)
        choice.stamps.append(at)
        if into is None:
            into = choice.text
        if len(into) < _TEXT_KEPT:
            into += data
        if choice.first_answer_at is None and into is not choice.reasoning:
            choice.first_answer_at = at

    def add_thought(self, choice: Choice, text: str, at: float) -> None:
        choice.thoughts += 1
        self.add(choice, text, at, choice.reasoning)

    def add_silent(self, choice: Choice, at: float) -> None:
        """Half a character or a hidden token has no text. More of them than the limit allows are no progress."""
        if choice.silent < self.limit + _FRAMING_CHUNKS:
            choice.silent += 1
            self.chunks += 1
            self.progress_at = at

    def finish(self, choice: Choice, reason: str, at: float) -> None:
        if not choice.finish:
            self.progress_at = at
        choice.finish = reason

    def fail(self, fault: Fault | None) -> None:
        """The first error is the cause. Later ones follow from it."""
        if self.fault is None:
            self.fault = fault

    @staticmethod
    def count(value: object) -> int | None:
        """A token count from the server, if it is a believable one."""
        if type(value) is int and 0 <= value < _MOST_TOKENS:
            return value
        return None
