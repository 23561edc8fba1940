"""Keep episodes clear of what is known, so that one shallow failure does not hide the others."""

import math
from collections import Counter
from collections.abc import Iterable
from random import Random

from msgspec.structs import replace

from loadgen.commands.hunt.edits import variants_in
from loadgen.model.spec import AvoidRule, Condition, FeatureValue, Plan, RequestSpec, Wave
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.fields import GREEDY
from loadgen.workload.features.table import BY_NAME, SMALLEST_BURST, Variant, draft_of, filter_features

_LOOSER = 0.8  # of a number that turned out not to be safe
_SAVED_UP = 2  # of what adds up towards a failure, one episode may use this many
_MOST_EDITS = 200  # each takes something away, so more are never needed


def matches_any_request(condition: Condition) -> bool:
    """Any request meets it."""
    return not (condition.variants or condition.prompt or condition.answer)


def is_broad(avoid_rule: AvoidRule) -> bool:
    """Keeping clear of it leaves next to no batch to test."""
    return (
        not avoid_rule.tokens
        and all(map(matches_any_request, avoid_rule.conditions))
        and _size(avoid_rule) <= SMALLEST_BURST
    )


def _size(avoid_rule: AvoidRule) -> int:
    return sum(condition.count for condition in avoid_rule.conditions)


def _is_way(feature_value: FeatureValue, variant: Variant) -> bool:
    feature, name = variant
    return feature_value.feature == feature and (feature_value.variant == name if name else feature_value != GREEDY)


def meets(spec: RequestSpec, condition: Condition, scope: Scope) -> bool:
    if not all(
        any(_is_way(feature_value, variant) for feature_value in spec.feature_values) for variant in condition.variants
    ):
        return False
    draft = draft_of(spec, scope)
    return (
        condition.prompt <= draft.prompt <= (condition.longest_prompt or math.inf) and draft.answer >= condition.answer
    )


def _count(specs: Iterable[RequestSpec], condition: Condition, scope: Scope) -> int:
    return sum(meets(spec, condition, scope) for spec in specs)


def _holds(wave: Wave, avoid_rule: AvoidRule, scope: Scope) -> bool:
    if len(wave) < _size(avoid_rule) or any(
        _count(wave, condition, scope) < condition.count for condition in avoid_rule.conditions
    ):
        return False
    return sum(draft_of(spec, scope).tokens for spec in wave) >= avoid_rule.tokens


def breaks_rule(plan: Plan, avoid_rule: AvoidRule, scope: Scope) -> bool:
    """For one that adds up, any step towards it counts."""
    if avoid_rule.together:
        return any(_holds(wave, avoid_rule, scope) for wave in plan.waves)
    return any(_count(plan.specs, condition, scope) for condition in avoid_rule.conditions)


def is_enough(plan: Plan, avoid_rule: AvoidRule, scope: Scope) -> bool:
    """The plan has all that the failure needs, whatever came before it."""
    if avoid_rule.together:
        return breaks_rule(plan, avoid_rule, scope)
    return all(
        plan.times * _count(plan.specs, condition, scope) >= condition.count for condition in avoid_rule.conditions
    )


def looser(avoid_rule: AvoidRule, any_way: bool) -> AvoidRule:
    """For a failure that came back although its hazard was avoided."""
    needs = [
        Condition(
            variants=tuple((feature, "" if any_way else variant) for feature, variant in condition.variants),
            prompt=int(_LOOSER * condition.prompt),
            longest_prompt=condition.longest_prompt and int(condition.longest_prompt / _LOOSER),
            answer=int(_LOOSER * condition.answer),
        )
        for condition in avoid_rule.conditions
        if not matches_any_request(condition)
    ]
    others = round(_LOOSER * _size(avoid_rule)) - len(needs)
    if avoid_rule.together and others > 0:
        needs.append(Condition(count=others))
    return replace(avoid_rule, conditions=tuple(needs), tokens=int(_LOOSER * avoid_rule.tokens))


def other_ways(avoid_rules: Iterable[AvoidRule], plan: Plan) -> list[AvoidRule]:
    """For a failure that adds up and came back early: this plan's other ways of its features must count too."""
    counted = {
        variant
        for avoid_rule in avoid_rules
        if not avoid_rule.together
        for condition in avoid_rule.conditions
        for variant in condition.variants
    }
    features = {feature for feature, variant in counted if variant and BY_NAME[feature].leaves_state_after}
    others = [variant for variant in variants_in(plan) if variant[0] in features and variant not in counted]
    return [AvoidRule(conditions=(Condition(variants=(variant,)),), together=False) for variant in others]


class Avoidance:
    def __init__(self, scope: Scope, rng: Random) -> None:
        self.used_up = False  # something was left out that a fresh server could have had
        self._scope = scope
        self._rng = rng
        self._spent: Counter[Condition] = Counter()  # since the server started

    def on_fresh(self) -> None:
        self._spent.clear()
        self.used_up = False

    def on_wave(self, wave: Wave, avoid_rules: Iterable[AvoidRule]) -> None:
        for condition in {
            condition for avoid_rule in avoid_rules if not avoid_rule.together for condition in avoid_rule.conditions
        }:
            self._spent[condition] += _count(wave, condition, self._scope)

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
        telling = [condition for condition in avoid_rule.conditions if not matches_any_request(condition)]
        crowd = avoid_rule.tokens or _size(avoid_rule) >= SMALLEST_BURST
        condition = self._rng.choice(telling) if telling and not (crowd and self._rng.getrandbits(1)) else None
        waves = []
        for wave in plan.waves:
            if condition and _holds(wave, avoid_rule, self._scope):
                [wave] = self._at_most((wave,), condition, condition.count - 1)
            while wave and _holds(wave, avoid_rule, self._scope):
                wave = wave[:-1]
            waves.append(wave)
        return Plan(tuple(waves))

    def _avoid_in_all(self, plan: Plan, avoid_rule: AvoidRule) -> Plan:
        """It takes all of its needs, so the one with the most room left is held short."""
        condition = max(avoid_rule.conditions, key=lambda condition: condition.count - self._spent[condition])
        room = max(0, condition.count - 1 - self._spent[condition])
        if not room and condition.count > _SAVED_UP and _count(plan.specs, condition, self._scope):
            self.used_up = True
        return Plan(self._at_most(plan.waves, condition, min(room, _SAVED_UP)))

    def _at_most(self, waves: tuple[Wave, ...], condition: Condition, allowed: int) -> tuple[Wave, ...]:
        variant = self._rng.choice(condition.variants) if condition.variants else None
        edited = []
        for wave in waves:
            specs = []
            for spec in wave:
                if meets(spec, condition, self._scope):
                    allowed -= 1
                    spec = spec if allowed >= 0 else self._without(spec, condition, variant)
                specs.append(spec)
            edited.append(tuple(specs))
        return tuple(edited)

    def _without(self, spec: RequestSpec, condition: Condition, variant: Variant | None) -> RequestSpec:
        if variant:
            return filter_features(spec, lambda feature_value: not _is_way(feature_value, variant))
        small = self._scope.small
        if condition.prompt:
            shorter = replace(spec, prompt=max(small.prompt, int(_LOOSER * condition.prompt)))
        else:
            shorter = replace(spec, answer=max(small.answer, int(_LOOSER * condition.answer)))
        # A feature may set the length, whatever the recipe says.
        return replace(small, at=spec.at) if meets(shorter, condition, self._scope) else shorter
