"""What every data format is read into."""

from enum import StrEnum, auto

from msgspec import Struct

from loadgen.model.format import Json

MEND_OR_SKIP = "Mend that row, or pass --skip-bad-rows."


class BadRow(ValueError):
    """An entry that cannot be read."""

    def __init__(self, problem: str, hint: str = MEND_OR_SKIP) -> None:
        super().__init__(problem)
        self.hint = hint


class Form(StrEnum):
    """How a row states its prompt."""

    LINE = auto()
    TEXT = auto()
    LENGTH = auto()
    IDS = auto()
    MESSAGES = auto()
    EXAMPLE = auto()  # messages that end with the answer
    FIRST_QUESTION = auto()
    TURNS = auto()
    BODY = auto()


class Origin(Struct, frozen=True):
    """Which of an entry's columns gave what, so that the user can be told."""

    form: Form = Form.LINE
    prompt: tuple[str, ...] = ()
    output: str | None = None
    measured: bool = False  # `output` holds an answer, and not a number
    sent: tuple[str, ...] = ()  # as fields of the request
    unused: tuple[str, ...] = ()


class Row(Struct):
    """A request as a file states it: its text in `messages`, or only a length in `input_tokens`."""

    messages: list[Json] = []
    input_tokens: int = 0
    output_tokens: int | None = None
    blocks: list[str] = []  # Mooncake's ids: equal ones stand for equal text
    params: Json = {}
    is_body: bool = False  # so its output length is only a limit, and it may have none
    stream: bool | None = None
    api: str | None = None
    time: float | None = None  # seconds since the file's first timestamp
    delay: float | None = None  # seconds since the row or turn before
    turns: list["Row"] = []  # those after the first
    origin: Origin = Origin()

    @property
    def empty(self) -> bool:
        """BurstGPT logs failed requests with no tokens, and ShareGPT has conversations with no question."""
        if self.output_tokens == 0:
            return True
        return not self.messages and not self.input_tokens


def said(text: str, role: str = "user") -> list[Json]:
    """One message, or none for a blank text."""
    if not text.strip():
        return []
    return [{"role": role, "content": text}]
