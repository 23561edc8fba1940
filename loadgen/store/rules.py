"""What the user allows of the server."""

from collections.abc import Sequence

from loadgen.model.record import BLAMELESS, FAILURES, Record
from loadgen.model.slo import parse_slo


class Rules:
    def __init__(
        self, max_error_rate: float = 0.0, allow: Sequence[str] = (), slos: Sequence[str] = (), max_decay: float = 1.0
    ) -> None:
        self.max_error_rate = max_error_rate
        self.max_decay = max_decay
        self.slos = [parse_slo(text) for text in slos]
        self._allowed = [text.lower() for text in allow]
        self._texts = [text for text in self._allowed if text not in FAILURES]

    def allows(self, record: Record) -> bool:
        return record.outcome in self._allowed or any(text in record.said.lower() for text in self._texts)

    def counts(self, record: Record) -> bool:
        """Whether this record counts against the server."""
        return record.outcome not in BLAMELESS and not record.excuse and not self.allows(record)

    def is_good(self, record: Record) -> bool:
        """Whether an ok request counts towards goodput."""
        return bool(self.slos) and all(slo.met_by(record) for slo in self.slos if slo.statistic)
