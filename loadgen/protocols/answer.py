"""What has arrived of one answer."""

from array import array

from loadgen.protocols.faults import Fault

_TEXT_KEPT = 1 << 20  # more than any honest answer, and a bound on an endless one
_MOST_TOKENS = 1 << 31  # a count above this is a sentinel or an overflow


class Answer:
    needs_finish = True  # without a finish reason, it was cut short

    def __init__(self) -> None:
        self.chunks = 0  # events that carried a token, even one with no text
        self.stamps = array("d")  # when each chunk with text arrived
        self.progress_at: float | None = None
        self.first_answer_at: float | None = None
        self.reasoned = False
        self.text = bytearray()
        self.finish: str | None = None
        self.done = False
        self.fault: Fault | None = None
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.cached_tokens: int | None = None

    def read(self, data: bytes, at: float) -> bool:
        """Take one event or a whole body. False if it is JSON of some other protocol."""
        raise NotImplementedError

    def add(self, text: str, at: float) -> None:
        self.chunks += 1
        self.progress_at = at
        if text:
            self.stamps.append(at)
            if self.first_answer_at is None:
                self.first_answer_at = at
            if len(self.text) < _TEXT_KEPT:
                self.text += text.encode()

    def add_thought(self, at: float) -> None:
        self.chunks += 1
        self.progress_at = at
        self.stamps.append(at)
        self.reasoned = True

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
