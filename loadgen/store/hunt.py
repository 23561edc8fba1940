"""All that the journal holds of a hunt. It keeps counts in place of records, so that a night fills no disk."""

from collections import Counter

from loadgen.model import events

_MOST_POINTS = 400  # more than a chart can show


class HuntLog:
    def __init__(self) -> None:
        self.survey: events.Surveyed | None = None
        self.findings: dict[int, events.Found] = {}
        self.unconfirmed: dict[int, events.Suspected] = {}
        self.known: dict[int, events.KnownRetested] = {}
        self.pairs: set[tuple[str, str]] = set()  # each in alphabetical order
        self.avoided: list[str] = []
        self.episodes = 0
        self.outcomes: Counter[str] = Counter()
        self.unusable = 0
        self.served_s = 0.0
        self.input_tokens = 0
        self.output_tokens = 0
        self.points: list[events.Hunted] = []  # neighbours are added up as the hunt grows long
        self.settled: set[int] = set()  # findings that are due a notice: complete, or the hunt has ended with them
        self.announced: set[int | None] = set()
        self._stride = 1
        self._in_last = 0

    @property
    def has_begun(self) -> bool:
        return bool(self.points or self.findings or self.unconfirmed)

    def add_survey(self, event: events.Surveyed) -> None:
        self.survey = event

    def add_finding(self, event: events.Found) -> None:
        self.findings[event.finding.id] = event
        if event.stored_finding.finished:
            self.settled.add(event.finding.id)

    def add_known(self, event: events.KnownRetested) -> None:
        self.known[event.known.id] = event

    def add_suspect(self, event: events.Suspected) -> None:
        self.unconfirmed[event.unconfirmed.id] = event

    def drop_suspect(self, event: events.Withdrawn) -> None:
        self.unconfirmed.pop(event.id, None)

    def add_end(self) -> None:
        self.settled.update(self.findings)

    def add_progress(self, event: events.Hunted) -> None:
        self.episodes += event.episodes
        self.outcomes.update(event.outcomes)
        self.unusable += event.unusable
        self.served_s = max(self.served_s, event.served_s)
        self.input_tokens += event.input_tokens
        self.output_tokens += event.output_tokens
        self.pairs.update(event.pairs)
        self.avoided = event.avoided
        if self.points and self._in_last < self._stride:
            self.points[-1] = _joined(self.points[-1], event)
            self._in_last += 1
            return
        if len(self.points) == _MOST_POINTS:
            self.points = list(map(_joined, self.points[::2], self.points[1::2]))
            self._stride *= 2
        self.points.append(event)
        self._in_last = 1


def _joined(earlier: events.Hunted, later: events.Hunted) -> events.Hunted:
    return events.Hunted(
        t=later.t,
        episodes=earlier.episodes + later.episodes,
        outcomes=dict(Counter(earlier.outcomes) + Counter(later.outcomes)),
        input_tokens=earlier.input_tokens + later.input_tokens,
        output_tokens=earlier.output_tokens + later.output_tokens,
        pairs=earlier.pairs + later.pairs,
        avoided=later.avoided,
        investigating_s=earlier.investigating_s + later.investigating_s,
    )
