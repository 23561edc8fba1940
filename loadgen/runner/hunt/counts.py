"""Adds up what a hunt sends, and journals it now and then."""

from collections import Counter
from collections.abc import Collection

from msgspec.structs import replace

from loadgen.model.answers import Heard
from loadgen.model.events import Hunted
from loadgen.model.record import Record
from loadgen.protocols.faults import is_refusal
from loadgen.store.groups import Groups
from loadgen.store.recorder import Recorder
from loadgen.store.rules import Rules

_MOST_LINES = 3000  # in one hunt, however long
_SHORTEST_S = 0.5  # between two, so that the live view keeps up


def is_server_fault(record: Record, rules: Rules) -> bool:
    """True if a hunt holds this failure against the server. A server may refuse or throttle a request."""
    return rules.counts(record) and record.outcome != "throttled" and not is_refusal(record)


class Counts:
    def __init__(self, recorder: Recorder, duration_s: float) -> None:
        self._recorder = recorder
        self._every_s = max(_SHORTEST_S, duration_s / _MOST_LINES)
        self._logged_s = 0.0
        self._news = Hunted(steered=recorder.fold.hunt.steered)
        self._outcomes: Counter[str] = Counter()
        self._errors = Groups()

    def add(self, heard: Heard) -> None:
        """A request that the survey sent alone and saw refused is listed with its text, but is no failure."""
        record = heard.record
        fold = self._recorder.fold
        if fold.hunt.survey or not is_refusal(record):
            self._outcomes[record.outcome] += 1
        if record.outcome == "ok":
            self._news.input_tokens += record.input_tokens or 0
            self._news.output_tokens += record.output_tokens or 0
            self._news.unusable += bool(fold.rules.unusable(heard.flaws))
            self._news.served_s = record.end_s
        elif record.outcome != "cancelled":
            self._errors.add_error(record, is_server_fault(record, fold.rules))
        if self._recorder.now() - self._logged_s > self._every_s:
            self.flush()

    def add_episode(self, pairs: list[tuple[str, str]], steered: Collection[str]) -> None:
        self._news.episodes += 1
        self._news.pairs = self._news.pairs + pairs
        self._news.steered = list(steered)

    def add_investigation(self, seconds: float) -> None:
        self._news.investigating_s += round(seconds, 3)

    def flush(self) -> None:
        self._news.outcomes = dict(self._outcomes)
        known = self._recorder.fold.groups
        errors = self._errors.errors()
        self._news.errors = [group if known.needs_example(group) else replace(group, example=None) for group in errors]
        self._errors = Groups()
        self._logged_s = self._recorder.log(self._news).t
        self._news = Hunted(steered=self._news.steered)
        self._outcomes.clear()
