"""Ways to make a plan smaller."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import count

from msgspec.structs import replace

from loadgen.model.spec import FeatureValue, Plan, RequestSpec
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.lengths import BLOCK_EDGE, SHARED_PREFIX
from loadgen.workload.features.table import (
    BY_NAME,
    Variant,
    draft_of,
    filter_features,
    kind_of,
    variants_of,
    with_feature_values,
)

# Ways to make a plan smaller.


Edit = Callable[[RequestSpec], RequestSpec]


def kinds_in(plan: Plan) -> Counter[RequestSpec]:
    return Counter(map(kind_of, plan.specs))


def variants_in(plan: Plan) -> list[Variant]:
    return sorted(set().union(*map(variants_of, plan.specs)))


def tidy(waves: Iterable[Iterable[RequestSpec]]) -> Plan:
    """With no empty wave, and each starting at zero."""
    tidied = []
    for wave in filter(None, map(tuple, waves)):
        tidied.append(tuple(replace(spec, at=round(spec.at - wave[0].at, 3)) for spec in wave))
    return Plan(tuple(tidied))


def edited(plan: Plan, edit: Edit, kind: RequestSpec | None = None) -> Plan:
    """Every request, or those of one kind."""
    return tidy([edit(spec) if kind in (None, kind_of(spec)) else spec for spec in wave] for wave in plan.waves)


def edited_once(plan: Plan, edit: Edit, kind: RequestSpec, place: int) -> Plan:
    """The request of that kind at that place among them."""
    places = count()
    return edited(plan, lambda spec: edit(spec) if next(places) == place else spec, kind)


def together(plan: Plan) -> Plan:
    return edited(plan, kind_of)


def in_sequence(plan: Plan) -> Plan:
    return tidy([spec] for spec in plan.specs)


def with_only(variants: Collection[Variant]) -> Edit:
    return lambda spec: filter_features(
        spec, lambda feature_value: (feature_value.feature, feature_value.variant) in variants
    )


def without(variant: Variant) -> Edit:
    return lambda spec: filter_features(
        spec, lambda feature_value: (feature_value.feature, feature_value.variant) != variant
    )


def into(kind: RequestSpec) -> Edit:
    return lambda spec: replace(kind, at=spec.at)


def with_opening(number: int) -> Edit:
    """Where a request shares an opening, it is this one."""

    def edit(spec: RequestSpec) -> RequestSpec:
        shares = any(feature_value.feature == SHARED_PREFIX.name for feature_value in spec.feature_values)
        return with_feature_values(spec, [FeatureValue(SHARED_PREFIX.name, SHARED_PREFIX.name, str(number))] * shares)

    return edit


def as_lengths(kind: RequestSpec, scope: Scope) -> Iterator[RequestSpec]:
    """An image or a turn may be needed only for the tokens that it adds."""
    draft = draft_of(kind, scope)
    for variant in sorted(variants_of(kind)):
        bare = without(variant)(kind)
        left = draft_of(bare, scope)
        if left.tokens < draft.tokens:
            yield replace(bare, prompt=draft.prompt + draft.extra - left.extra)


def as_edges(kind: RequestSpec, scope: Scope) -> list[RequestSpec]:
    """Or for the edge of a block, on which those tokens happen to put the prompt."""
    counted = filter_features(kind, lambda feature_value: feature_value.feature not in BLOCK_EDGE.clashes)
    edges = {
        feature_value.variant: feature_value for feature_value in BLOCK_EDGE.feature_values(scope)
    }  # the largest block is a multiple of all
    return [with_feature_values(counted, [edge]) for edge in edges.values() if counted != kind]


def prompt_up_to(tokens: int) -> Edit:
    return lambda spec: replace(spec, prompt=min(spec.prompt, tokens))


def answer_up_to(tokens: int, smallest: int) -> Edit:
    """One that is small is no longer asked to be brief, or it would hardly overlap another."""
    return lambda spec: replace(spec, answer=min(spec.answer, tokens), brief=spec.brief and tokens > smallest)


def with_first(plan: Plan, kind: RequestSpec, left: int) -> Plan:
    """The first ones stay: a request of another kind may have to find them there."""
    places = count()
    return tidy([each for each in wave if kind_of(each) != kind or next(places) < left] for wave in plan.waves)


def with_count(plan: Plan, kind: RequestSpec, left: int) -> Plan:
    """The last ones stay: a limit strikes the request that passes it."""
    surplus = kinds_in(plan)[kind] - left
    waves = []
    for wave in plan.waves:
        kept = []
        for spec in wave:
            if surplus > 0 and kind_of(spec) == kind:
                surplus -= 1
            else:
                kept.append(spec)
        waves.append(kept)
    return tidy(waves)


# Guesses at what leaves something behind in a server. Each is a plan that is sent over and over.


_WIDEST = 32  # requests at once, which is only for speed
_WIDEST_LONG = 4


def leaves_state_after(spec: RequestSpec) -> bool:
    return any(BY_NAME[feature_value.feature].leaves_state_after for feature_value in spec.feature_values)


def guesses(sent: Plan, scope: Scope) -> Iterator[Plan]:
    """The plainest first, since what any request causes the others cause too."""
    yield tidy([[scope.small] * min(_WIDEST, sent.width)])
    wearing = list(by_way(sent, scope))
    yield from wearing
    longest = max(draft_of(spec, scope).prompt for spec in sent.specs)
    if longest < scope.long_prompt:
        return
    long_ones = max(sum(spec.prompt >= scope.long_prompt for spec in wave) for wave in sent.waves)
    yield tidy([[replace(scope.small, prompt=longest)] * min(_WIDEST_LONG, max(1, long_ones))])
    for plan in wearing:
        if plan.size > 1:  # what pushes a prefix out of a cache need not share one
            yield tidy([replace(spec, prompt=longest)] for spec in plan.specs)


def by_way(sent: Plan, scope: Scope) -> Iterator[Plan]:
    """Each way that wears, with nothing else. One that takes several requests needs a prompt for a cache to hold."""
    latest = {
        (feature_value.feature, feature_value.variant): (feature_value, spec)
        for spec in sent.specs
        for feature_value in spec.feature_values
    }
    for feature_value, spec in latest.values():
        if count := BY_NAME[feature_value.feature].leaves_state_after:
            prompt = spec.prompt if count > 1 else scope.small.prompt
            yield tidy([[replace(scope.small, prompt=prompt, feature_values=(feature_value,))]] * count)


def by_other_ways(sent: Plan, scope: Scope) -> Iterator[Plan]:
    """Any feature may leak, as a grammar that is never freed does."""
    latest = {
        (feature_value.feature, feature_value.variant): feature_value
        for spec in sent.specs
        for feature_value in spec.feature_values
    }
    for feature_value in latest.values():
        feature = BY_NAME[feature_value.feature]
        if not (feature.leaves_state_after or feature.requires):
            yield tidy([[replace(scope.small, feature_values=(feature_value,))]])


def requests_to_match(guess: Plan, sent: Plan, scope: Scope) -> int:
    """As many of its sort as were sent, or for long prompts as many tokens."""
    kind = next(guess.specs)
    if kind.prompt >= scope.long_prompt:
        return sent.times * math.ceil(prompt_tokens(sent.specs, scope) / kind.prompt)
    features = {feature_value.feature for feature_value in kind.feature_values}
    alike = sum(features <= {feature_value.feature for feature_value in spec.feature_values} for spec in sent.specs)
    return sent.times * alike * len(guess.waves)  # the first of a pair only fills the cache


def prompt_tokens(specs: Iterable[RequestSpec], scope: Scope) -> int:
    return sum(draft_of(spec, scope).prompt for spec in specs)
