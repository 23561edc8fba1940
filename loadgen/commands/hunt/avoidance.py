"""Keep episodes clear of what is known, so that one shallow failure does not hide the others."""

import math
from collections import Counter
from collections.abc import Iterable
from random import Random

from msgspec.structs import replace

from loadgen.commands.hunt.edits import ways_in
from loadgen.model.spec import AvoidRule, FeatureValue, Need, Plan, RequestSpec, Wave
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.fields import GREEDY
from loadgen.workload.features.table import BY_NAME, SMALLEST_BURST, Way, draft_of, keeping

_LOOSER = 0.8  # of a number that turned out not to be safe
_SAVED_UP = 2  # of what adds up towards a failure, one episode may use this many
_MOST_EDITS = 200  # each takes something away, so more are never needed


def is_bare(need: Need) -> bool:
    """Any request meets it."""
    return not (need.ways or need.prompt or need.answer)


def is_broad(avoid_rule: AvoidRule) -> bool:
    """Keeping clear of it leaves next to no batch to test."""
    return not avoid_rule.tokens and all(map(is_bare, avoid_rule.needs)) and _size(avoid_rule) <= SMALLEST_BURST


def _size(avoid_rule: AvoidRule) -> int:
    return sum(need.count for need in avoid_rule.needs)


def _is_way(feature_value: FeatureValue, way: Way) -> bool:
    feature, name = way
    return feature_value.feature == feature and (feature_value.way == name if name else feature_value != GREEDY)


def meets(spec: RequestSpec, need: Need, scope: Scope) -> bool:
    if not all(any(_is_way(feature_value, way) for feature_value in spec.feature_values) for way in need.ways):
        return False
    draft = draft_of(spec, scope)
    return need.prompt <= draft.prompt <= (need.longest_prompt or math.inf) and draft.answer >= need.answer


def _count(specs: Iterable[RequestSpec], need: Need, scope: Scope) -> int:
    return sum(meets(spec, need, scope) for spec in specs)


def _holds(wave: Wave, avoid_rule: AvoidRule, scope: Scope) -> bool:
    if len(wave) < _size(avoid_rule) or any(_count(wave, need, scope) < need.count for need in avoid_rule.needs):
        return False
    return sum(draft_of(spec, scope).tokens for spec in wave) >= avoid_rule.tokens


def runs_into(plan: Plan, avoid_rule: AvoidRule, scope: Scope) -> bool:
    """For one that adds up, any step towards it counts."""
    if avoid_rule.together:
        return any(_holds(wave, avoid_rule, scope) for wave in plan.waves)
    return any(_count(plan.specs, need, scope) for need in avoid_rule.needs)


def is_enough(plan: Plan, avoid_rule: AvoidRule, scope: Scope) -> bool:
    """The plan has all that the failure needs, whatever came before it."""
    if avoid_rule.together:
        return runs_into(plan, avoid_rule, scope)
    return all(plan.times * _count(plan.specs, need, scope) >= need.count for need in avoid_rule.needs)


def looser(avoid_rule: AvoidRule, any_way: bool) -> AvoidRule:
    """For a failure that came back although its hazard was avoided."""
    needs = [
        Need(
            ways=tuple((feature, "" if any_way else way) for feature, way in need.ways),
            prompt=int(_LOOSER * need.prompt),
            longest_prompt=need.longest_prompt and int(need.longest_prompt / _LOOSER),
            answer=int(_LOOSER * need.answer),
        )
        for need in avoid_rule.needs
        if not is_bare(need)
    ]
    others = round(_LOOSER * _size(avoid_rule)) - len(needs)
    if avoid_rule.together and others > 0:
        needs.append(Need(count=others))
    return replace(avoid_rule, needs=tuple(needs), tokens=int(_LOOSER * avoid_rule.tokens))


def other_ways(avoid_rules: Iterable[AvoidRule], plan: Plan) -> list[AvoidRule]:
    """For a failure that adds up and came back early: this plan's other ways of its features must count too."""
    counted = {
        way for avoid_rule in avoid_rules if not avoid_rule.together for need in avoid_rule.needs for way in need.ways
    }
    features = {feature for feature, way in counted if way and BY_NAME[feature].wears}
    others = [way for way in ways_in(plan) if way[0] in features and way not in counted]
    return [AvoidRule(needs=(Need(ways=(way,)),), together=False) for way in others]


class Avoidance:
    def __init__(self, scope: Scope, rng: Random) -> None:
        self.used_up = False  # something was left out that a fresh server could have had
        self._scope = scope
        self._rng = rng
        self._spent: Counter[Need] = Counter()  # since the server started

    def on_fresh(self) -> None:
        self._spent.clear()
        self.used_up = False

    def on_wave(self, wave: Wave, avoid_rules: Iterable[AvoidRule]) -> None:
        for need in {need for avoid_rule in avoid_rules if not avoid_rule.together for need in avoid_rule.needs}:
            self._spent[need] += _count(wave, need, self._scope)

    def avoid(self, plan: Plan, avoid_rules: list[AvoidRule]) -> Plan | None:
        """None if nothing of it is left."""
        for _ in range(_MOST_EDITS):
            edited = plan
            for avoid_rule in avoid_rules:
                edited = (
                    self._avoid_at_once(edited, avoid_rule)
                    if avoid_rule.together
                    else self._avoid_in_all(edited, avoid_rule)
                )
            edited = Plan(tuple(filter(None, edited.waves)))
            if edited == plan:
                return plan if plan.waves else None
            plan = edited
        return None

    def _avoid_at_once(self, plan: Plan, avoid_rule: AvoidRule) -> Plan:
        """A hazard has several sides, and each episode keeps clear of one, so that the others are still tried."""
        telling = [need for need in avoid_rule.needs if not is_bare(need)]
        crowd = avoid_rule.tokens or _size(avoid_rule) >= SMALLEST_BURST
        need = self._rng.choice(telling) if telling and not (crowd and self._rng.getrandbits(1)) else None
        waves = []
        for wave in plan.waves:
            if need and _holds(wave, avoid_rule, self._scope):
                [wave] = self._at_most((wave,), need, need.count - 1)
            while wave and _holds(wave, avoid_rule, self._scope):
                wave = wave[:-1]
            waves.append(wave)
        return Plan(tuple(waves))

    def _avoid_in_all(self, plan: Plan, avoid_rule: AvoidRule) -> Plan:
        """It takes all of its needs, so the one with the most room left is held short."""
        need = max(avoid_rule.needs, key=lambda need: need.count - self._spent[need])
        room = max(0, need.count - 1 - self._spent[need])
        if not room and need.count > _SAVED_UP and _count(plan.specs, need, self._scope):
            self.used_up = True
        return Plan(self._at_most(plan.waves, need, min(room, _SAVED_UP)))

    def _at_most(self, waves: tuple[Wave, ...], need: Need, allowed: int) -> tuple[Wave, ...]:
        way = self._rng.choice(need.ways) if need.ways else None
        edited = []
        for wave in waves:
            specs = []
            for spec in wave:
                if meets(spec, need, self._scope):
                    allowed -= 1
                    spec = spec if allowed >= 0 else self._without(spec, need, way)
                specs.append(spec)
            edited.append(tuple(specs))
        return tuple(edited)

    def _without(self, spec: RequestSpec, need: Need, way: Way | None) -> RequestSpec:
        if way:
            return keeping(spec, lambda feature_value: not _is_way(feature_value, way))
        small = self._scope.small
        if need.prompt:
            shorter = replace(spec, prompt=max(small.prompt, int(_LOOSER * need.prompt)))
        else:
            shorter = replace(spec, answer=max(small.answer, int(_LOOSER * need.answer)))
        # A feature may set the length, whatever the recipe says.
        return replace(small, at=spec.at) if meets(shorter, need, self._scope) else shorter
