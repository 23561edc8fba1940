"""Which of a trial's errors the server got over, and which were its last."""

from loadgen.model.failure import signature
from loadgen.model.record import Record

_MOST_KINDS = 100  # masking misses some ids, which would make the tables grow with the run

ErrorKind = tuple[str, str]  # an outcome and a signature


def kind_of(record: Record) -> ErrorKind:
    return record.outcome, signature(record.error)


class Survival:
    """The server has survived an error once it has answered a request that was sent after it."""

    def __init__(self) -> None:
        self.survived: set[ErrorKind] = set()
        self.last_errors: dict[ErrorKind, Record] = {}  # the first of each kind among those not survived

    def add_error(self, record: Record) -> None:
        if len(self.last_errors) < _MOST_KINDS:
            self.last_errors.setdefault(kind_of(record), record)

    def add_ok(self, record: Record) -> None:
        for kind in [kind for kind, error in self.last_errors.items() if error.end_s <= record.start_s]:
            del self.last_errors[kind]
            if len(self.survived) < _MOST_KINDS:
                self.survived.add(kind)
