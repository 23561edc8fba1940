"""Does this plan still show the failure? One that is rare, or that needs history, is sent over and over."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.model.recipe import Plan, Symptom
from loadgen.search.hunt.grounds import Remains
from loadgen.search.hunt.habits import Habits
from loadgen.search.hunt.scout import LONGEST_HISTORY, MOST_TOKENS, Attempt, Scout, Waiting
from loadgen.search.hunt.symptoms import ANSWER, Shot, Shown, is_telling, looks_like
from loadgen.search.hunt.wear import prompt_tokens
from loadgen.workload.features.recipes import draft_of

_MARGIN = 2.5  # times the requests that it took to show
_SLOWER = 5  # a narrower plan may take this many times as long over them, and a second
_SUSPECTS_TRIED = 3  # of one attempt, alone


class OutOfTime(Exception):
    """No one failure may take the whole night."""


@dataclass(frozen=True)
class Proof:
    """A time when the failure showed."""

    plan: Plan  # with the times that it had been sent
    shots: list[Shot]
    witness: Shot | None  # None where only the probe showed it
    remains: Remains | None
    seconds: float
    silent_s: float  # the longest that a healthy server might keep these requests waiting
    fresh: bool = False  # the server had had nothing else

    @classmethod
    def of(cls, attempt: Attempt, shown: Shown) -> "Proof":
        return cls(attempt.plan, attempt.shots, shown.shot, attempt.remains, attempt.seconds, attempt.silent_s)

    @property
    def once(self) -> Plan:
        return replace(self.plan, times=1)


class Effort(NamedTuple):
    """How long a plan is sent over before it is taken to pass."""

    requests: int = 0
    seconds: float = math.inf

    @classmethod
    def like(cls, proof: Proof) -> "Effort":
        return cls(math.ceil(_MARGIN * proof.plan.size), 1 + _SLOWER * proof.seconds)

    def at_least(self, other: "Effort") -> "Effort":
        seconds = max(effort.seconds for effort in (self, other) if effort.requests)
        return Effort(max(self.requests, other.requests), seconds)


class Oracle:
    def __init__(
        self, scout: Scout, habits: Habits, symptom: Symptom, until_s: float, on_other: Callable[[Attempt], None]
    ) -> None:
        self.symptom = symptom
        self.until_s = until_s
        self.effort = Effort()
        self.fresh = False  # every plan gets a restarted server, since earlier ones would do part of its work
        self.others: list[Symptom] = []  # that the last attempt showed instead
        self.failure_s = 0.0  # what the last failure cost beyond its own trial, the restart aside
        self._scout = scout
        self._habits = habits
        self._on_other = on_other
        self._is_worded = False  # its words came again, so a crash without them is another
        self._known: dict[Hashable, Proof | None] = {}

    def change(self, effort: Effort) -> None:
        """What passed with less effort may not pass now."""
        self.effort = effort
        self._known.clear()

    async def shows(self, plan: Plan) -> Proof | None:
        key = self._key(plan)
        if key not in self._known:
            self._known[key] = await self.attempt(plan, self.effort)
        proof = self._known[key]
        return proof and dataclasses.replace(proof, plan=replace(plan, times=proof.plan.times))

    async def attempt(self, plan: Plan, effort: Effort, fresh: bool = False) -> Proof | None:
        proof = await self._persist(plan, effort, fresh or self.fresh)
        if not proof and any(other.lasting for other in self.others):  # another bug got there first, perhaps by wear
            proof = await self._persist(plan, effort, fresh=False)
        return proof

    async def _persist(self, plan: Plan, effort: Effort, fresh: bool) -> Proof | None:
        scout = self._scout
        if scout.grounds.now() > self.until_s:
            raise OutOfTime
        tokens = prompt_tokens(plan.recipes, scout.scope)
        most = max(1, min(math.ceil(effort.requests / plan.size), LONGEST_HISTORY // plan.size, MOST_TOKENS // tokens))
        shots: list[Shot] = []
        seconds = 0.0
        await scout.ready(fresh)
        unworn = not scout.history.requests and scout.grounds.can_restart
        for times in range(1, most + 1):
            if scout.grounds.now() > self.until_s:
                raise OutOfTime
            began_s = scout.grounds.now()
            last = times == most or seconds > effort.seconds
            attempt = await scout.attempt(plan, Waiting.QUICK, probed=last)
            shots += _after_all(attempt.shots) if shots else attempt.shots
            seconds += min(attempt.seconds, _SLOWER * scout.pace.plan_s(plan))  # a wait for a hang is no work
            if shown := await self._sought_in(attempt):
                self.failure_s = max(0.0, scout.grounds.now() - began_s - scout.pace.plan_s(plan))
                if shown.shot and self.symptom.sentinel:  # the script must send it too
                    shots += _after_all([shown.shot])
                remains = attempt.remains if shown.symptom.lasting == self.symptom.lasting else None  # another's doing
                return Proof(replace(plan, times=times), shots, shown.shot, remains, seconds, attempt.silent_s, unworn)
            self.others = [shown.symptom for shown in attempt.shown]
            self._on_other(attempt)
            if last or any(other.lasting for other in self.others):
                break
        return None

    async def _sought_in(self, attempt: Attempt) -> Shown | None:
        symptom = self.symptom
        if symptom.family == "hang":
            return self._hang_in(attempt)
        if symptom.family != ANSWER:
            alike = (shown for shown in attempt.shown if looks_like(shown.symptom, symptom))
            found = next((shown for shown in alike if shown.symptom.words or not self._is_worded), None)
            self._is_worded |= bool(found and is_telling(symptom) and found.symptom.words)
            return found
        if any(shown.symptom.lasting for shown in attempt.shown):
            return None
        if symptom.sentinel:
            spoilt = await self._habits.spoilt_sentinel(symptom)
            return spoilt and Shown(symptom, spoilt)
        check = symptom.words
        suspects = [shot for shot in attempt.shots if self._habits.suspects(check, shot)]
        for shot in suspects[::-1][:_SUSPECTS_TRIED]:
            if await self._habits.is_fine_alone(check, shot):
                return Shown(symptom, shot)
        return None

    def _hang_in(self, attempt: Attempt) -> Shown | None:
        """Giving up on a stuck request is a hang-up, which may set off another bug. So a hang that lasts may not."""
        hang = next((shown for shown in attempt.shown if shown.symptom.family == "hang"), None)
        if hang and not hang.symptom.lasting:
            self.symptom = hang.symptom
        return hang if hang and (hang.shot or self.symptom.lasting) else None

    def _key(self, plan: Plan) -> Hashable:
        """A feature may set a length, and then the recipe's own makes no difference."""
        scope = self._scout.scope
        return tuple(
            tuple(
                replace(recipe, prompt=draft_of(recipe, scope).prompt, answer=draft_of(recipe, scope).answer)
                for recipe in wave
            )
            for wave in plan.waves
        )


def _after_all(shots: list[Shot]) -> list[Shot]:
    """As a later wave."""
    first, *rest = shots
    return [first._replace(heard=first.heard._replace(request=replace(first.heard.request, waits=True))), *rest]
