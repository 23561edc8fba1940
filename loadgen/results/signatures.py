"""Errors grouped by their message with the changing parts masked."""

import re

from loadgen.model import Json, Record

TABLE_LIMIT = 100
# repro.py embeds this pattern, so it must mean the same to any Python 3.
MASK = (
    r'(?<=marker ")[a-z ]+'
    r"|(?:\b(?:id|ID)[=:] ?|cmpl-|\breq[-_])[\w<>-]+"
    r"|(?<![\w-])(?:[a-zA-Z_-]*\d[\w.:-]*(?<![.:])|[a-f]{8,}\b)"
)
_MASK = re.compile(MASK)


def signature(message: str | None) -> str:
    return " ".join(_MASK.sub("#", (message or "")[:400]).split())[:200]


class Signatures:
    def __init__(self) -> None:
        self._table: dict[tuple[str, str], Json] = {}

    def add(self, record: Record, counted: bool) -> None:
        key = record.outcome, signature(record.error)
        if key not in self._table and len(self._table) >= TABLE_LIMIT:
            key = record.outcome, "(other messages)"
        if not (row := self._table.get(key)):
            row = self._table[key] = {
                "outcome": key[0],
                "signature": key[1],
                "count": 0,
                "counted": 0,
                "example": record.error,
                "status": record.status,
                "kind": record.kind,
                "first_s": record.end_s,
            }
        row["count"] += 1
        row["counted"] += counted
        row["last_s"] = record.end_s

    def rows(self) -> list[Json]:
        return sorted((dict(row) for row in self._table.values()), key=lambda row: -row["count"])
