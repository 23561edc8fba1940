"""The whole hunt: recheck what is known, survey, and then one episode after another until the time is up."""

import json
from dataclasses import dataclass
from random import Random

import anyio

from loadgen.model.recipe import Plan
from loadgen.search.hunt.episodes import Composer
from loadgen.search.hunt.follow_up import FollowUp
from loadgen.search.hunt.grounds import Grounds, Remains
from loadgen.search.hunt.habits import Habits
from loadgen.search.hunt.keeper import Keeper
from loadgen.search.hunt.ledger import Bug, Ledger
from loadgen.search.hunt.scout import CLEAR_HANG_S, Scout, Waiting
from loadgen.search.hunt.steering import Steering, is_bare, runs_into
from loadgen.search.hunt.survey import Menu, Survey
from loadgen.search.hunt.symptoms import ANSWER, Shot
from loadgen.workload.features.clients import BURST
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.lengths import LONG_ANSWER, LONG_PROMPT
from loadgen.workload.features.recipes import with_touches
from loadgen.workload.features.routing import MODELS
from loadgen.workload.features.sampling import GREEDY, LOGPROBS
from loadgen.workload.features.table import NAMES

_LONGEST_SHARE = 1 / 40  # of the hunt, for one episode, within these bounds
_LONGEST_S = (4.0, 180.0)
_LAST_SHARE = 1 / 10  # no episode starts in the last seconds, where a hang could not be told
# A server is restarted only to be given more of what wears it once that has paid off this many times, and ever less
# often, so that it also gets old.
_REFRESH_TIMES = 30
_REFRESH_GROWTH = 1.5
_SHORTEST_LIFE_S = 20.0
_ADAPTERS_WITH_CANARIES = 2  # each takes eight requests to learn, and two are enough to mix


@dataclass(frozen=True)
class Brief:
    """What to hunt for, and what is known already."""

    features: tuple[str, ...]
    widest: int  # requests in one wave
    end_s: float
    hang_s: float  # the silence that is a hang, on a server with nothing to do
    first_index: int  # no earlier sitting has used it, or any above
    bugs: list[Bug]
    unchecked: list[Bug]  # those of them that an earlier hunt found
    interrupted: list[Bug]  # those that were being looked into
    met: frozenset[tuple[str, str]] = frozenset()
    from_preflight: tuple[tuple[Shot, Remains], ...] = ()  # its requests that failed


class Hunter:
    def __init__(self, grounds: Grounds, scope: Scope, keeper: Keeper, brief: Brief) -> None:
        self._brief = brief
        self._keeper = keeper
        self._rng = Random(f"{scope.seed} {brief.first_index}")
        self._scout = Scout(grounds, scope, brief.first_index, brief.hang_s, brief.end_s)
        self._habits = Habits(self._scout)
        self._ledger = Ledger(scope, brief.bugs)
        self._steering = Steering(scope, self._rng)
        self._follow_up = FollowUp(self._scout, self._habits, self._ledger, keeper, brief.widest)
        self._scout.on_fresh = self._steering.on_fresh
        self._scout.on_wave = lambda wave: self._steering.on_wave(wave, self._ledger.hazards)
        shortest_s, longest_s = _LONGEST_S
        self._longest_s = min(longest_s, max(shortest_s, _LONGEST_SHARE * brief.end_s))
        self._life_s = _SHORTEST_LIFE_S
        for shot, remains in brief.from_preflight:
            self._scout.add_unplanned_failure(shot, remains)

    async def hunt(self) -> None:
        try:
            await self._hunt()
        finally:
            self._follow_up.leave_open()

    async def _hunt(self) -> None:
        brief = self._brief
        unfinished = [bug for bug in self._ledger.of("finding") if not bug.trail.finished]
        await self._recheck(answers=False)
        await self._catch_up(unfinished, answers=False)  # first, or the survey would run into them again
        await self._follow_up.follow()
        menu = await self._survey()
        await self._recheck(answers=True)  # now that habits and canaries are known
        await self._catch_up(unfinished, answers=True)
        composer = Composer(self._scout, menu, brief.widest, self._longest_s, self._rng)
        composer.met.update(brief.met)
        while self._scout.left_s > min(CLEAR_HANG_S, _LAST_SHARE * brief.end_s):
            await anyio.lowlevel.checkpoint()
            await self._episode(composer)

    async def _recheck(self, answers: bool) -> None:
        for bug in self._brief.unchecked:
            if (bug.trail.symptom.family == ANSWER) == answers:
                await self._follow_up.recheck(bug)

    async def _catch_up(self, unfinished: list[Bug], answers: bool) -> None:
        """With what was left half done when the hunt was stopped."""
        for bug in (*unfinished, *self._brief.interrupted):
            settled = bug not in self._ledger.bugs  # a suspect that has shown again since
            if settled or (bug.trail.symptom.family == ANSWER) != answers:
                continue
            if bug.standing == "finding":
                await self._follow_up.finish(bug)
            else:
                await self._follow_up.take_up(bug)

    async def _survey(self) -> Menu:
        scout = self._scout
        scope = scout.scope
        self._keeper.on_surveying()
        survey = Survey(scout, self._habits, self._longest_s, self._is_safe, self._follow_up.follow)
        menu = await survey.run(self._brief.features)
        self._follow_up.takes_greedy = menu.takes_greedy
        if menu.takes_greedy:
            asking = with_touches(scope.small, [GREEDY, *LOGPROBS.touches(scope)[-1:]])
            await scout.ready()
            with_logprobs = self._is_safe(Plan(((asking,),)))
            scope.canaries.extend(await scout.grounds.learn_canaries(with_logprobs, self._safe_adapters(menu)))
        self._keeper.on_survey(menu)
        for check in sorted(self._habits.habitual):
            self._keeper.on_habit(check)
        return menu

    def _safe_adapters(self, menu: Menu) -> list[str]:
        small = self._scout.scope.small
        touches = menu.touches.get(MODELS.name, [])[:_ADAPTERS_WITH_CANARIES]
        return [json.loads(touch.value) for touch in touches if self._is_safe(Plan(((with_touches(small, [touch]),),)))]

    def _is_safe(self, plan: Plan) -> bool:
        return not any(runs_into(plan, hazard, self._scout.scope) for hazard in self._ledger.hazards)

    async def _episode(self, composer: Composer) -> None:
        scout = self._scout
        await scout.ready(self._wants_fresh())
        plan = self._steering.steer(composer.draw(), self._ledger.hazards_for_episode(self._rng))
        if not plan or scout.pace.plan_s(plan) > max(scout.left_s / 2, 0):
            return
        self._keeper.on_episode(plan)
        attempt = await scout.attempt(plan, Waiting.QUICK if self._ledger.may_hang(plan) else Waiting.USUAL)
        self._keeper.on_sent(composer.note(attempt, scout.grounds.metrics), self._steered())
        await self._follow_up.follow(attempt)

    def _wants_fresh(self) -> bool:
        """A failure at the fifth hang-up leaves four for finding others, each time that the server starts."""
        grounds = self._scout.grounds
        age_s = grounds.now() - self._scout.history.since_s
        if not self._steering.used_up or age_s < max(self._life_s, _REFRESH_TIMES * grounds.restart_s):
            return False
        self._life_s = _REFRESH_GROWTH * age_s
        return True

    def _steered(self) -> list[str]:
        hazards = [hazard for bug in self._ledger.of("finding", "known") for hazard in bug.trail.hazards]
        names = set()
        for hazard in hazards:
            for need in hazard.needs:
                names |= {feature for feature, _ in need.ways}
                if (need.prompt and not need.ways) or hazard.tokens:
                    names.add(LONG_PROMPT.name)
                if need.answer and not need.ways:
                    names.add(LONG_ANSWER.name)
            if all(map(is_bare, hazard.needs)) and not hazard.tokens:
                names.add(BURST.name)
        return sorted(names & set(NAMES))
