"""Prompts that a cache has seen, in part or whole."""

from random import Random

from msgspec.structs import replace

from loadgen.model.recipe import Recipe
from loadgen.workload.features.feature import Draft, Feature, Scope, between

_SHORTEST_SHARED = 80  # tokens: a few blocks of a small size
_TURNS = (2, 3, 6, 10)
TURN_WORDS = 6  # in each message after the first
_TURN_TOKENS = 40  # at most, for an answer and the next question with their role markers


def _fill_blocks(recipe: Recipe, rng: Random, scope: Scope) -> Recipe:
    prompt = between(rng, scope.small.prompt + _SHORTEST_SHARED, scope.long_prompt - 1)
    return replace(recipe, prompt=max(recipe.prompt, prompt))


def _share(draft: Draft, way: str, opening: int) -> None:
    draft.shared = opening


def _repeat(draft: Draft, way: str, value: None) -> None:
    draft.identical = True


def _converse(draft: Draft, way: str, turns: int) -> None:
    draft.turns = turns
    draft.extra += _TURN_TOKENS * (turns - 1)


SHARED_PREFIX = Feature("shared-prefix", lambda scope: [("shared-prefix", 0)], _share, _fill_blocks, wears=2)
SAME_PROMPT = Feature("same-prompt", lambda scope: [("same-prompt", None)], _repeat, requires=SHARED_PREFIX.name)
MULTI_TURN = Feature(
    "multi-turn",
    lambda scope: [("turns", turns) for turns in _TURNS if 2 * _TURN_TOKENS * turns < scope.window],
    _converse,
    brings=SHARED_PREFIX.name,
    needs_answer=True,
)
