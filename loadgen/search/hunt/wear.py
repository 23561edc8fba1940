"""Guesses at what leaves something behind in a server. Each is a plan that is sent over and over."""

import math
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from loadgen.model.recipe import Plan, Recipe
from loadgen.search.hunt.edits import tidy
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.recipes import draft_of
from loadgen.workload.features.table import BY_NAME

_WIDEST = 32  # requests at once, which is only for speed
_WIDEST_LONG = 4


def wears(recipe: Recipe) -> bool:
    return any(BY_NAME[touch.feature].wears for touch in recipe.touches)


def guesses(sent: Plan, scope: Scope) -> Iterator[Plan]:
    """The plainest first, since what any request causes the others cause too."""
    yield tidy([[scope.small] * min(_WIDEST, sent.width)])
    wearing = list(by_way(sent, scope))
    yield from wearing
    longest = max(draft_of(recipe, scope).prompt for recipe in sent.recipes)
    if longest < scope.long_prompt:
        return
    long_ones = max(sum(recipe.prompt >= scope.long_prompt for recipe in wave) for wave in sent.waves)
    yield tidy([[replace(scope.small, prompt=longest)] * min(_WIDEST_LONG, max(1, long_ones))])
    for plan in wearing:
        if plan.size > 1:  # what pushes a prefix out of a cache need not share one
            yield tidy([replace(recipe, prompt=longest)] for recipe in plan.recipes)


def by_way(sent: Plan, scope: Scope) -> Iterator[Plan]:
    """Each way that wears, with nothing else. One that takes several requests needs a prompt for a cache to hold."""
    latest = {(touch.feature, touch.way): (touch, recipe) for recipe in sent.recipes for touch in recipe.touches}
    for touch, recipe in latest.values():
        if count := BY_NAME[touch.feature].wears:
            prompt = recipe.prompt if count > 1 else scope.small.prompt
            yield tidy([[replace(scope.small, prompt=prompt, touches=(touch,))]] * count)


def by_other_ways(sent: Plan, scope: Scope) -> Iterator[Plan]:
    """Any feature may leak, as a grammar that is never freed does."""
    latest = {(touch.feature, touch.way): touch for recipe in sent.recipes for touch in recipe.touches}
    for touch in latest.values():
        feature = BY_NAME[touch.feature]
        if not (feature.wears or feature.requires):
            yield tidy([[replace(scope.small, touches=(touch,))]])


def requests_to_match(guess: Plan, sent: Plan, scope: Scope) -> int:
    """As many of its sort as were sent, or for long prompts as many tokens."""
    kind = next(guess.recipes)
    if kind.prompt >= scope.long_prompt:
        return sent.times * math.ceil(prompt_tokens(sent.recipes, scope) / kind.prompt)
    features = {touch.feature for touch in kind.touches}
    alike = sum(features <= {touch.feature for touch in recipe.touches} for recipe in sent.recipes)
    return sent.times * alike * len(guess.waves)  # the first of a pair only fills the cache


def prompt_tokens(recipes: Iterable[Recipe], scope: Scope) -> int:
    return sum(draft_of(recipe, scope).prompt for recipe in recipes)
