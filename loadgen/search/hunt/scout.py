"""Sends a plan, with new words each time, and remembers what the server has had since it started."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count

from msgspec.structs import replace

from loadgen.model.recipe import Plan, Recipe, Wave
from loadgen.model.record import BROKEN, SILENT
from loadgen.model.request import Request
from loadgen.search.hunt.edits import with_opening
from loadgen.search.hunt.grounds import Grounds, Patience, Remains
from loadgen.search.hunt.pace import Pace
from loadgen.search.hunt.symptoms import Shot, Shown, symptoms_of
from loadgen.search.hunt.wear import prompt_tokens
from loadgen.workload.features.bases import recipe_like
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.recipes import draft_of
from loadgen.workload.features.writing import Place, write

# A history is sent again whole, and stored whole, so it is bounded.
LONGEST_HISTORY = 20_000  # requests
MOST_TOKENS = 4_000_000
CLEAR_HANG_S = 5.0  # a healthy server may pause for a few seconds, to collect garbage or to compile
_PATIENT_TIMES = 4  # the usual wait
_MOST_UNPLANNED = 8
_CLOSING_S = 2.0  # for a probe and the reports, after the last wait


class Waiting(Enum):
    QUICK = auto()  # a hang is known already, and only sought again
    USUAL = auto()
    PATIENT = auto()


@dataclass(frozen=True)
class Attempt:
    plan: Plan  # as far as it was sent
    shots: list[Shot]
    remains: Remains | None  # None if there was no need to probe
    shown: list[Shown]
    seconds: float
    silent_s: float  # the longest that a healthy server might keep these requests waiting
    quick: bool  # it waited too briefly to call a hang, unless that is a known one


class History:
    """The latest waves that this server has had."""

    def __init__(self, scope: Scope, since_s: float) -> None:
        self.since_s = since_s
        self.requests = 0  # also those that have been forgotten
        self.waves: deque[Wave] = deque()
        self._scope = scope
        self._plans = 0
        self._kept = 0
        self._tokens = 0

    def begin_plan(self) -> None:
        """Each plan had an opening of its own, and must have when they are all sent again as one."""
        self._plans += 1

    def add(self, wave: Wave) -> None:
        self.requests += len(wave)
        self.waves.append(tuple(map(with_opening(self._plans), wave)))
        self._count(wave, 1)
        while len(self.waves) > 1 and (self._kept > LONGEST_HISTORY or self._tokens > MOST_TOKENS):
            self._count(self.waves.popleft(), -1)

    def _count(self, wave: Wave, sign: int) -> None:
        self._kept += sign * len(wave)
        self._tokens += sign * prompt_tokens(wave, self._scope)


class Scout:
    def __init__(self, grounds: Grounds, scope: Scope, first_index: int, hang_s: float, end_s: float) -> None:
        """`hang_s`: the silence that is a hang, on a server with nothing to do."""
        self.grounds = grounds
        self.scope = scope
        self.pace = Pace(scope)
        self.history = History(scope, grounds.now())
        self.end_s = end_s
        self.on_wave: Callable[[Wave], None] = lambda wave: None
        self.on_fresh: Callable[[], None] = lambda: None
        self.hang_s = hang_s
        self.unplanned_failures: deque[Attempt] = deque(
            maxlen=_MOST_UNPLANNED
        )  # failures that are still to be followed up
        self._indexes = count(first_index)

    @property
    def left_s(self) -> float:
        return self.end_s - self.grounds.now()

    async def ready(self, fresh: bool = False) -> None:
        if await self.grounds.ready(fresh):
            self.history = History(self.scope, self.grounds.now())
            self.on_fresh()

    async def attempt(self, plan: Plan, waiting: Waiting = Waiting.USUAL, probed: bool = True) -> Attempt:
        """Once, whatever its `times`. Unless `probed`, a good answer will do."""
        quick = waiting is Waiting.QUICK
        await self.ready()
        began_s = self.grounds.now()
        group = next(self._indexes)
        self.history.begin_plan()
        shots: list[Shot] = []
        waves: list[Wave] = []
        silent_s = 0.0
        for wave in plan.waves:
            requests = [write(draft_of(recipe, self.scope), Place(next(self._indexes), group)) for recipe in wave]
            requests[0] = replace(requests[0], waits=bool(waves))
            last = await self._send(wave, requests, waiting)
            shots += last
            waves.append(wave)
            silent_s = max(silent_s, self.pace.wait_s(self.pace.silent_work_s(requests), 0.0, quick=False))
            if self._may_be_lost(last):
                break
        seconds = self.grounds.now() - began_s
        remains = None
        if probed or any(shot.record.outcome != "ok" for shot in last):
            remains = await self._probe(shots, quick)
        shown = symptoms_of(shots, remains, self.grounds.counts)
        return Attempt(Plan(tuple(waves)), shots, remains, shown, seconds, silent_s, quick)

    async def alone(self, recipe: Recipe) -> Attempt:
        return await self.attempt(Plan(((replace(recipe, at=0.0),),)), probed=False)

    async def again(self, shot: Shot) -> Shot | None:
        """The very same bytes, by themselves. None if they got no answer to judge."""
        await self.ready()
        request = replace(shot.heard.request, at=0.0, waits=False)
        shots = await self._send((replace(shot.recipe, at=0.0),), [request], Waiting.USUAL)
        if shots and shots[0].is_answered:
            return shots[0]
        await self._probe(shots, quick=True)
        return None

    async def after_others(self, plan: Plan) -> None:
        """A script has sent this, and may have left the server in any state."""
        for wave in plan.waves * plan.times:
            self.history.add(wave)
            self.on_wave(wave)
        await self._probe([], quick=True)

    def add_unplanned_failure(self, shot: Shot, remains: Remains) -> None:
        """Take the failure of a request that was part of no plan, such as a probe, as if its recipe had been sent."""
        shown = symptoms_of([shot], remains, self.grounds.counts)
        seconds = shot.record.end_s - shot.record.start_s
        self.unplanned_failures.append(
            Attempt(Plan(((shot.recipe,),)), [shot], remains, shown, seconds, 0.0, quick=False)
        )

    async def _send(self, wave: Wave, requests: list[Request], waiting: Waiting) -> list[Shot]:
        self.history.add(wave)
        self.on_wave(wave)
        patience = self.pace.patience(wave, self._sure_s, waiting is Waiting.QUICK)
        answers = await self.grounds.send(requests, _longer(patience) if waiting is Waiting.PATIENT else patience)
        recipes = {request.index: recipe for request, recipe in zip(requests, wave, strict=True)}
        shots = [Shot(recipes[heard.request.index], heard) for heard in answers.heard]
        if all(shot.record.outcome in ("ok", "cancelled") for shot in shots):
            self.pace.learn(wave, answers)
        return shots

    async def _probe(self, shots: list[Shot], quick: bool) -> Remains:
        hung = any(shot.record.outcome in SILENT for shot in shots)  # then the long wait has been made
        abandoned = [shot.heard.request for shot in shots if shot.record.outcome == "cancelled" and not hung]
        wait_s = self.pace.wait_s(self.pace.backlog_s(abandoned), self._sure_s, quick or hung)
        remains = await self.grounds.probe(wait_s)
        for heard in remains.failed_probes:
            self.add_unplanned_failure(Shot(recipe_like(heard.request, self.scope), heard), remains)
        return remains

    def _may_be_lost(self, shots: list[Shot]) -> bool:
        failed = [shot.record for shot in shots if self.grounds.counts(shot.record) and not shot.is_doubtful]
        return len(failed) == len(shots) or any(record.outcome in BROKEN | SILENT for record in failed)

    @property
    def _sure_s(self) -> float:
        """A hang in the last seconds must not pass for want of time to wait."""
        return min(self.hang_s, max(CLEAR_HANG_S, self.left_s - _CLOSING_S))


def _longer(patience: Patience) -> Patience:
    return Patience(lambda waiting: _PATIENT_TIMES * patience.silence_s(waiting), _PATIENT_TIMES * patience.total_s)
