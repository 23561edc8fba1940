"""What every data format is read into."""

from msgspec import Struct

from loadgen.model.format import Json


class BadRow(ValueError):
    """An entry that cannot be read."""


class Row(Struct):
    """A request as a file states it: its text in `messages`, or only a length in `input_tokens`."""

    messages: list[Json] = []
    input_tokens: int = 0
    output_tokens: int | None = None
    blocks: list[str] = []  # Mooncake's ids: equal ones stand for equal text
    params: Json | None = None  # set where the row is a request body
    stream: bool | None = None
    api: str | None = None
    time: float | None = None  # seconds since the file's first timestamp
    delay: float | None = None  # seconds since the row or turn before
    turns: list["Row"] = []  # those after the first
    from_ids: bool = False  # its length is that of a list of token ids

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
