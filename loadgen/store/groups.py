"""Records grouped by their error, their warning or their drawn values, in bounded memory."""

from collections import Counter
from copy import copy
from dataclasses import dataclass

from msgspec.structs import replace

from loadgen.model.failure import signature
from loadgen.model.record import Record
from loadgen.model.summary import ErrorGroup
from loadgen.protocols.gateways import page_text

# Masking misses some ids, and a profile can vary many fields. Either would make a table grow with the run.
_MOST_SIGNATURES = 100
_MOST_VARIANTS = 200


@dataclass
class WarningGroup:
    example: str
    count: int = 0


class Groups:
    def __init__(self) -> None:
        self.warnings: dict[str, WarningGroup] = {}  # by check
        self.variants: dict[tuple[str, str], Counter[str]] = {}  # outcomes, by kind and drawn values
        self._errors: dict[tuple[str, str], ErrorGroup] = {}

    def add_error(self, record: Record, counted: bool) -> None:
        group = ErrorGroup(
            outcome=record.outcome,
            signature=signature(record.error),
            count=1,
            counted=int(counted),
            example=record.error,
            status=record.status,
            kind=record.kind,
            first_s=record.end_s,
            last_s=record.end_s,
        )
        self.add_group(group)

    def add_group(self, more: ErrorGroup) -> None:
        key = more.outcome, more.signature
        if key not in self._errors and len(self._errors) >= _MOST_SIGNATURES:
            key = more.outcome, "(other messages)"
        if key not in self._errors:
            example = more.example and page_text(more.example)
            self._errors[key] = replace(more, signature=key[1], example=example, count=0, counted=0)
        group = self._errors[key]
        group.count += more.count
        group.counted += more.counted
        group.last_s = more.last_s

    def needs_example(self, group: ErrorGroup) -> bool:
        return (group.outcome, group.signature) not in self._errors and len(self._errors) < _MOST_SIGNATURES

    def add_warning(self, warning: str) -> None:
        check, _, example = warning.partition(": ")
        self.warnings.setdefault(check, WarningGroup(example)).count += 1

    def add_variant(self, kind: str, varied: str, outcome: str) -> None:
        if (kind, varied) in self.variants or len(self.variants) < _MOST_VARIANTS:
            self.variants.setdefault((kind, varied), Counter())[outcome] += 1

    def errors(self) -> list[ErrorGroup]:
        """The commonest first."""
        return sorted(map(copy, self._errors.values()), key=lambda group: -group.count)
