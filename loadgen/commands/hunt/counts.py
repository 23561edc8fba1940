"""Counts a hunt's requests. They are not journalled one by one, since a night has millions."""

from collections import Counter
from collections.abc import Collection

from msgspec.structs import replace

from loadgen.model.answers import Result
from loadgen.model.events import Hunted
from loadgen.protocols.faults import is_refusal
from loadgen.session.executor import is_server_fault
from loadgen.store.state import Recorder
from loadgen.store.stats import Groups

_MOST_LINES = 3000  # of counts in the journal, however long the hunt is
_SHORTEST_S = 0.5  # between two lines. It is short enough for the live view.


class Counts:
    """Adds up what a hunt sends, and writes the sums to the journal now and then."""

    def __init__(self, recorder: Recorder, duration_s: float) -> None:
        self._recorder = recorder
        self._every_s = max(_SHORTEST_S, duration_s / _MOST_LINES)
        self._logged_s = 0.0
        self._pending = Hunted(avoided=recorder.state.hunt.avoided)
        self._outcomes: Counter[str] = Counter()
        self._errors = Groups()

    def add(self, result: Result) -> None:
        """Count one request. A refusal in the survey only shows that a feature is unsupported, so it is no failure."""
        record = result.record
        state = self._recorder.state
        if state.hunt.survey or not is_refusal(record):
            self._outcomes[record.outcome] += 1
        if record.outcome == "ok":
            self._pending.input_tokens += record.input_tokens or 0
            self._pending.output_tokens += record.output_tokens or 0
            self._pending.unusable += bool(state.rules.unusable(result.flaws))
            self._pending.served_s = record.end_s
        elif record.outcome != "cancelled":
            self._errors.add_error(record, is_server_fault(record, state.rules))
        if self._recorder.now() - self._logged_s > self._every_s:
            self.flush()

    def add_episode(self, pairs: list[tuple[str, str]], avoided: Collection[str]) -> None:
        self._pending.episodes += 1
        self._pending.pairs = self._pending.pairs + pairs
        self._pending.avoided = list(avoided)

    def add_investigation(self, seconds: float) -> None:
        self._pending.investigating_s += round(seconds, 3)

    def flush(self) -> None:
        self._pending.outcomes = dict(self._outcomes)
        known = self._recorder.state.groups
        errors = self._errors.errors()
        self._pending.errors = [
            group if known.needs_example(group) else replace(group, example=None) for group in errors
        ]
        self._errors = Groups()
        self._logged_s = self._recorder.log(self._pending).t
        self._pending = Hunted(avoided=self._pending.avoided)
        self._outcomes.clear()
