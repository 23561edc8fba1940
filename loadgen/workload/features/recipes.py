"""Read and edit recipes, by what their features say of themselves."""

import json
from collections.abc import Callable, Iterable
from functools import lru_cache

from msgspec.structs import replace

from loadgen.model.recipe import Recipe, Touch, Wave
from loadgen.workload.features.clients import BURST
from loadgen.workload.features.feature import Draft, Scope
from loadgen.workload.features.lengths import BLOCKS, FORCED_LENGTH
from loadgen.workload.features.sampling import GREEDY
from loadgen.workload.features.table import BY_NAME, FEATURES, NAMES
from loadgen.workload.window import longest_prompt

Way = tuple[str, str]  # a feature, and one of its ways
SMALLEST_BURST = 4  # fewer at once are only neighbours
_ORDER = {name: place for place, name in enumerate(BY_NAME)}
_OFF_THE_EDGE = 3  # tokens: past the edge and its two sides
_DRAFTS_KEPT = 1024


def kind_of(recipe: Recipe) -> Recipe:
    """Requests of one kind differ only in their words and their time."""
    return replace(recipe, at=0.0)


def ways_of(recipe: Recipe) -> set[Way]:
    return {(touch.feature, touch.way) for touch in recipe.touches}


def with_touches(recipe: Recipe, touches: Iterable[Touch]) -> Recipe:
    """A later touch takes the place of one of the same way."""
    by_way = {(touch.feature, touch.way): touch for touch in (*recipe.touches, *touches)}
    return replace(recipe, touches=tuple(sorted(by_way.values())))


def keeping(recipe: Recipe, keeps: Callable[[Touch], bool]) -> Recipe:
    """What requires a feature goes with it."""
    kept = [touch for touch in recipe.touches if keeps(touch)]
    left = {"", *(touch.feature for touch in kept)}
    return replace(recipe, touches=tuple(touch for touch in kept if BY_NAME[touch.feature].requires in left))


def is_overdriven(recipe: Recipe) -> bool:
    """Its answer is forced to go on past what would end it."""
    features = [BY_NAME[touch.feature] for touch in recipe.touches]
    return FORCED_LENGTH in features and any(feature.ends_answer for feature in features)


def features_of(recipe: Recipe, scope: Scope) -> set[str]:
    touched = {touch.feature for touch in recipe.touches if touch != GREEDY and touch.feature in NAMES}
    return touched | {feature.name for feature in FEATURES if feature.shows_in and feature.shows_in(recipe, scope)}


def features_in(wave: Wave, scope: Scope) -> set[str]:
    found = set().union(*(features_of(recipe, scope) for recipe in wave))
    if len(wave) >= SMALLEST_BURST and not any(recipe.at for recipe in wave):
        found.add(BURST.name)
    return found


@lru_cache(_DRAFTS_KEPT)
def draft_of(recipe: Recipe, scope: Scope) -> Draft:
    """With all of its touches laid, and made to fit the window. It is shared, so it is only to be read."""
    draft = Draft(
        scope=scope,
        protocol=scope.protocol,
        prompt=recipe.prompt,
        answer=min(recipe.answer, scope.window - scope.small.prompt - _OFF_THE_EDGE),
        at=recipe.at,
        params=dict(scope.fixed),
        stream=scope.endpoint.dialect.stream,
        plain=recipe.plain,
        brief=recipe.brief,
    )
    for touch in sorted(recipe.touches, key=lambda touch: _ORDER[touch.feature]):
        BY_NAME[touch.feature].lay(draft, touch.way, json.loads(touch.value))
    if not draft.exact:
        _keep_off_edges(draft)
    return draft


def _keep_off_edges(draft: Draft) -> None:
    """Only a feature puts a request on an edge, so that taking the feature away takes the edge away."""
    scope = draft.scope
    room = min(scope.window, longest_prompt(scope.endpoint.calibration) + draft.answer)
    room -= draft.extra + 2 * _OFF_THE_EDGE
    draft.prompt = max(scope.small.prompt, min(draft.prompt, room - draft.answer))
    draft.answer = max(1, min(draft.answer, room - draft.prompt))
    if (draft.prompt + 1) % BLOCKS[0] < _OFF_THE_EDGE:
        draft.prompt += _OFF_THE_EDGE
