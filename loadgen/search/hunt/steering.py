"""Keep episodes clear of what is known, so that one shallow failure does not hide the others."""

import math
from collections import Counter
from collections.abc import Iterable
from random import Random

from msgspec.structs import replace

from loadgen.model.recipe import Hazard, Need, Plan, Recipe, Touch, Wave
from loadgen.search.hunt.edits import ways_in
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.recipes import SMALLEST_BURST, Way, draft_of, keeping
from loadgen.workload.features.sampling import GREEDY
from loadgen.workload.features.table import BY_NAME

_LOOSER = 0.8  # of a number that turned out not to be safe
_SAVED_UP = 2  # of what adds up towards a failure, one episode may use this many
_MOST_EDITS = 200  # each takes something away, so more are never needed


def is_bare(need: Need) -> bool:
    """Any request meets it."""
    return not (need.ways or need.prompt or need.answer)


def is_broad(hazard: Hazard) -> bool:
    """Keeping clear of it leaves next to no batch to test."""
    return not hazard.tokens and all(map(is_bare, hazard.needs)) and _size(hazard) <= SMALLEST_BURST


def _size(hazard: Hazard) -> int:
    return sum(need.count for need in hazard.needs)


def _is_way(touch: Touch, way: Way) -> bool:
    feature, name = way
    return touch.feature == feature and (touch.way == name if name else touch != GREEDY)


def meets(recipe: Recipe, need: Need, scope: Scope) -> bool:
    if not all(any(_is_way(touch, way) for touch in recipe.touches) for way in need.ways):
        return False
    draft = draft_of(recipe, scope)
    return need.prompt <= draft.prompt <= (need.longest_prompt or math.inf) and draft.answer >= need.answer


def _count(recipes: Iterable[Recipe], need: Need, scope: Scope) -> int:
    return sum(meets(recipe, need, scope) for recipe in recipes)


def _holds(wave: Wave, hazard: Hazard, scope: Scope) -> bool:
    if len(wave) < _size(hazard) or any(_count(wave, need, scope) < need.count for need in hazard.needs):
        return False
    return sum(draft_of(recipe, scope).tokens for recipe in wave) >= hazard.tokens


def runs_into(plan: Plan, hazard: Hazard, scope: Scope) -> bool:
    """For one that adds up, any step towards it counts."""
    if hazard.together:
        return any(_holds(wave, hazard, scope) for wave in plan.waves)
    return any(_count(plan.recipes, need, scope) for need in hazard.needs)


def is_enough(plan: Plan, hazard: Hazard, scope: Scope) -> bool:
    """The plan has all that the failure needs, whatever came before it."""
    if hazard.together:
        return runs_into(plan, hazard, scope)
    return all(plan.times * _count(plan.recipes, need, scope) >= need.count for need in hazard.needs)


def looser(hazard: Hazard, any_way: bool) -> Hazard:
    """For a failure that came back although its hazard was avoided."""
    needs = [
        Need(
            ways=tuple((feature, "" if any_way else way) for feature, way in need.ways),
            prompt=int(_LOOSER * need.prompt),
            longest_prompt=need.longest_prompt and int(need.longest_prompt / _LOOSER),
            answer=int(_LOOSER * need.answer),
        )
        for need in hazard.needs
        if not is_bare(need)
    ]
    others = round(_LOOSER * _size(hazard)) - len(needs)
    if hazard.together and others > 0:
        needs.append(Need(count=others))
    return replace(hazard, needs=tuple(needs), tokens=int(_LOOSER * hazard.tokens))


def other_ways(hazards: Iterable[Hazard], plan: Plan) -> list[Hazard]:
    """For a failure that adds up and came back early: this plan's other ways of its features must count too."""
    counted = {way for hazard in hazards if not hazard.together for need in hazard.needs for way in need.ways}
    features = {feature for feature, way in counted if way and BY_NAME[feature].wears}
    others = [way for way in ways_in(plan) if way[0] in features and way not in counted]
    return [Hazard(needs=(Need(ways=(way,)),), together=False) for way in others]


class Steering:
    def __init__(self, scope: Scope, rng: Random) -> None:
        self.used_up = False  # something was left out that a fresh server could have had
        self._scope = scope
        self._rng = rng
        self._spent: Counter[Need] = Counter()  # since the server started

    def on_fresh(self) -> None:
        self._spent.clear()
        self.used_up = False

    def on_wave(self, wave: Wave, hazards: Iterable[Hazard]) -> None:
        for need in {need for hazard in hazards if not hazard.together for need in hazard.needs}:
            self._spent[need] += _count(wave, need, self._scope)

    def steer(self, plan: Plan, hazards: list[Hazard]) -> Plan | None:
        """None if nothing of it is left."""
        for _ in range(_MOST_EDITS):
            edited = plan
            for hazard in hazards:
                edited = self._avoid_at_once(edited, hazard) if hazard.together else self._avoid_in_all(edited, hazard)
            edited = Plan(tuple(filter(None, edited.waves)))
            if edited == plan:
                return plan if plan.waves else None
            plan = edited
        return None

    def _avoid_at_once(self, plan: Plan, hazard: Hazard) -> Plan:
        """A hazard has several sides, and each episode keeps clear of one, so that the others are still tried."""
        telling = [need for need in hazard.needs if not is_bare(need)]
        crowd = hazard.tokens or _size(hazard) >= SMALLEST_BURST
        need = self._rng.choice(telling) if telling and not (crowd and self._rng.getrandbits(1)) else None
        waves = []
        for wave in plan.waves:
            if need and _holds(wave, hazard, self._scope):
                [wave] = self._at_most((wave,), need, need.count - 1)
            while wave and _holds(wave, hazard, self._scope):
                wave = wave[:-1]
            waves.append(wave)
        return Plan(tuple(waves))

    def _avoid_in_all(self, plan: Plan, hazard: Hazard) -> Plan:
        """It takes all of its needs, so the one with the most room left is held short."""
        need = max(hazard.needs, key=lambda need: need.count - self._spent[need])
        room = max(0, need.count - 1 - self._spent[need])
        if not room and need.count > _SAVED_UP and _count(plan.recipes, need, self._scope):
            self.used_up = True
        return Plan(self._at_most(plan.waves, need, min(room, _SAVED_UP)))

    def _at_most(self, waves: tuple[Wave, ...], need: Need, allowed: int) -> tuple[Wave, ...]:
        way = self._rng.choice(need.ways) if need.ways else None
        edited = []
        for wave in waves:
            recipes = []
            for recipe in wave:
                if meets(recipe, need, self._scope):
                    allowed -= 1
                    recipe = recipe if allowed >= 0 else self._without(recipe, need, way)
                recipes.append(recipe)
            edited.append(tuple(recipes))
        return tuple(edited)

    def _without(self, recipe: Recipe, need: Need, way: Way | None) -> Recipe:
        if way:
            return keeping(recipe, lambda touch: not _is_way(touch, way))
        small = self._scope.small
        if need.prompt:
            shorter = replace(recipe, prompt=max(small.prompt, int(_LOOSER * need.prompt)))
        else:
            shorter = replace(recipe, answer=max(small.answer, int(_LOOSER * need.answer)))
        # A feature may set the length, whatever the recipe says.
        return replace(small, at=recipe.at) if meets(shorter, need, self._scope) else shorter
