"""What each check has seen of each kind of request, and so which suspects are worth an inquest."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from loadgen.model.answers import Flaws, Heard
from loadgen.model.record import title_of
from loadgen.model.request import Request

RISK = 1e-3  # of blaming the server for a run of bad luck
SECOND_RISK = 1e-2  # a run holds many inquests, so a blame that rests on a streak must pass a second test
LONGEST_STREAK = 48  # evidence that would take more requests than this is too weak to be worth them
_FREE_RECHECKS = 3  # that find nothing and hold up the load. After those, it takes a streak.
_PATIENCE = 10  # each further one makes the next this many times rarer
_VOUCHED = 100  # clean answers that an earlier run's inquest stands for
_REFERENCES = 2  # of each kind. A body may be a megabyte.


def unlikely_streak(like: int, unlike: int, risk: float = RISK) -> int | None:
    """How many more in a row luck would not give, after `like` of that sort and `unlike` of the other.

    It is Laplace's rule of succession, which allows for a rate that few answers have yet shown.
    """
    chance = 1.0
    for more in range(1, LONGEST_STREAK + 1):
        chance *= (like + more) / (like + unlike + 1 + more)
        if chance <= risk:
            return more
    return None


def decisive_streak(like: int, unlike: int) -> int:
    """Long enough for both tests at once."""
    return unlikely_streak(like, unlike, RISK * SECOND_RISK) or LONGEST_STREAK


@dataclass
class KindHistory:
    """One check, on one kind of request."""

    clean: int = 0
    references: list[Request] = field(default_factory=list)  # the first that were clean
    wrong: int = 0  # before the last clean one
    streak: int = 0  # since then
    cleared: int = 0  # not held against the server
    fruitless: int = 0  # inquests

    @property
    def is_habit(self) -> bool:
        return self.cleared >= max(1, self.clean) or self.fruitless >= _FREE_RECHECKS

    def add_clean(self, request: Request) -> None:
        self.clean += 1
        self.wrong += self.streak
        self.streak = 0
        if len(self.references) < _REFERENCES:
            self.references.append(request)

    def is_unusual(self) -> bool:
        """A habit is set aside only for as long as it keeps its usual rate."""
        if not self.is_habit:
            return True
        needed = unlikely_streak(self.wrong, self.clean, RISK / _PATIENCE ** max(0, self.fruitless - _FREE_RECHECKS))
        return needed is not None and self.streak >= needed


class CheckHistory:
    def __init__(self) -> None:
        self.proven: set[str] = set()  # checks that have failed the server in this run
        self.obeys_temperature: bool | None = None  # learned by the first inquest that needs it
        self._vouched: dict[str, KindHistory] = {}
        self._unflawed: dict[str, KindHistory] = defaultdict(
            KindHistory
        )  # by kind: as for a check that found nothing yet
        self._dossiers: dict[str, dict[str, KindHistory]] = defaultdict(dict)

    def kind_history(self, check: str, kind: str) -> KindHistory:
        if check not in self._dossiers[kind]:
            unflawed = self._unflawed[kind]
            self._dossiers[kind][check] = KindHistory(unflawed.clean, list(unflawed.references))
        return self._dossiers[kind][check]

    def note(self, request: Request, flaws: Flaws) -> list[str]:
        """Of every complete answer. Gives the checks whose suspicion should be looked into."""
        for check in flaws:
            self.kind_history(check, request.kind).streak += 1
        for check, kind_history in self._dossiers[request.kind].items():
            if check not in flaws:
                kind_history.add_clean(request)
        self._unflawed[request.kind].add_clean(request)
        return [check for check in flaws if check in self.proven or self.kind_history(check, request.kind).is_unusual()]

    def note_idle(self, heard: Heard) -> None:
        """What is wrong alone from the start is a habit."""
        self.note(heard.request, heard.flaws)
        self.clear(heard)

    def clear(self, heard: Heard) -> None:
        """Its flaws are not held against the server. The record keeps the first as a warning."""
        for check, excerpt in heard.flaws.items():
            self.kind_history(check, heard.request.kind).cleared += 1
            heard.record.warning = heard.record.warning or f"{title_of(check)}: {excerpt}"

    def vouch(self, check: str, requests: list[Request]) -> None:
        """An earlier run showed that these are fine alone, so a replay on a server that is still broken fails."""
        self.proven.add(check)
        self._vouched[check] = KindHistory(_VOUCHED, requests)

    def has_cleared(self, check: str) -> bool:
        return any(dossiers[check].cleared for dossiers in self._dossiers.values() if check in dossiers)

    def for_recheck(self, check: str, kind: str) -> KindHistory:
        return self._vouched.get(check) or self.kind_history(check, kind)

    def prove(self, check: str, kinds: Counter[str]) -> None:
        """What the server was blamed for says nothing of the model's habits."""
        self.proven.add(check)
        for kind, count in kinds.items():
            kind_history = self.kind_history(check, kind)
            kind_history.wrong = max(0, kind_history.wrong + kind_history.streak - count)
            kind_history.streak = 0
