"""How far the server's own counts fell below the lengths that were asked for."""

from typing import NamedTuple

from loadgen.model.record import Record


class Counted(NamedTuple):
    asked: int
    counted: int

    @property
    def missing(self) -> int:
        return self.asked - self.counted


class Shortfall:
    def __init__(self) -> None:
        self.worst: dict[str, Counted] = {}  # by the field of a request
        self.longest_answer = 0

    def add(self, record: Record) -> None:
        if record.turn or record.outcome not in ("ok", "truncated"):
            return
        self.longest_answer = max(self.longest_answer, record.output_tokens or 0)
        if not record.counted_by_server:
            return
        self._note("input_tokens", record.asked_input_tokens, record.input_tokens)
        if record.finish_reason == "length":  # any other answer has ended by itself
            self._note("output_tokens", record.asked_output_tokens, record.output_tokens)

    def _note(self, field: str, asked: int | None, counted: int | None) -> None:
        if asked and counted:
            seen = Counted(asked, counted)
            self.worst[field] = max(self.worst.get(field, seen), seen, key=lambda each: each.missing)
