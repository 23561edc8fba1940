"""What features are laid over, where that is not filler. They come and go as features do, and have no name in flags."""

import json

from msgspec.structs import replace

from loadgen.model.recipe import Recipe, Touch
from loadgen.model.request import CANARY as CANARY_KIND
from loadgen.model.request import CONTROL, Request
from loadgen.workload.features.feature import Draft, Feature, Scope
from loadgen.workload.features.lengths import FORCED_LENGTH
from loadgen.workload.features.routing import MODELS
from loadgen.workload.features.sampling import GREEDY

OWN_TEXT = "own text"


def _lay_own(draft: Draft, way: str, place: int) -> None:
    """The touch holds only the request's place, so no stored file holds a user's words twice."""
    if not (own := draft.scope.own):
        return
    request = own[place % len(own)]
    if way == OWN_TEXT:
        draft.own = request
        draft.prompt = max(draft.prompt, request.input_tokens)
    elif way in request.params:
        draft.params[way] = request.params[way]
        draft.own_fields |= request.own_text
        draft.extra += request.tool_tokens if way == "tools" else 0


def _make_canary(draft: Draft, way: str, value: None) -> None:
    draft.canary = True


WORKLOAD = Feature("workload", lay=_lay_own)
CANARY = Feature("canary", lay=_make_canary, requires=GREEDY.feature)


def own_recipe(scope: Scope, place: int) -> Recipe:
    """Its text and each of its fields can be taken away by itself."""
    request = scope.own[place]
    ways = [name for name in request.params if name not in scope.fixed]
    if request.own_text:
        ways.append(OWN_TEXT)
    touches = tuple(Touch(WORKLOAD.name, way, json.dumps(place)) for way in sorted(ways))
    text_tokens = request.input_tokens - request.tool_tokens - request.image_tokens
    return Recipe(prompt=text_tokens, answer=request.output_tokens or scope.small.answer, touches=touches)


def recipe_like(request: Request, scope: Scope) -> Recipe:
    """Return the nearest recipe to a request that loadgen wrote for itself, such as a probe."""
    touches = FORCED_LENGTH.touches(scope) if request.forced else []
    if request.kind == CANARY_KIND or request.params.get("temperature") == 0:
        touches = [*touches, GREEDY]
    prompt = max(scope.small.prompt, request.input_tokens)
    answer = request.output_tokens or scope.small.answer
    return Recipe(prompt=prompt, answer=answer, touches=tuple(sorted(touches)), brief=request.kind == CONTROL)


def canary_recipe(scope: Scope, beside: Recipe | None = None) -> Recipe:
    """It asks the same adapter as the request that it stands `beside`."""
    adapters = [touch for touch in beside.touches if touch.feature == MODELS.name] if beside else []
    return replace(scope.small, touches=(Touch(CANARY.name, CANARY.name), *adapters, GREEDY))
