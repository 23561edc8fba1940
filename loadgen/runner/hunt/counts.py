"""Adds up what a hunt sends, and journals it now and then."""

from collections import Counter
from collections.abc import Collection

from loadgen.model.events import Hunted
from loadgen.model.record import Record
from loadgen.search.hunt.symptoms import is_refusal
from loadgen.store.recorder import Recorder

_MOST_LINES = 3000  # in one hunt, however long
_SHORTEST_S = 0.5  # between two, so that the live view keeps up


class Counts:
    def __init__(self, recorder: Recorder, duration_s: float) -> None:
        self._recorder = recorder
        self._every_s = max(_SHORTEST_S, duration_s / _MOST_LINES)
        self._logged_s = 0.0
        self._news = Hunted(steered=recorder.fold.hunt.steered)
        self._outcomes: Counter[str] = Counter()

    def add_record(self, record: Record) -> None:
        """One that the survey sent alone and saw refused is no failure."""
        if self._recorder.fold.hunt.survey or not is_refusal(record):
            self._outcomes[record.outcome] += 1
        if record.outcome == "ok":
            self._news.input_tokens += record.input_tokens or 0
            self._news.output_tokens += record.output_tokens or 0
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
        self._logged_s = self._recorder.log(self._news).t
        self._news = Hunted(steered=self._news.steered)
        self._outcomes.clear()
