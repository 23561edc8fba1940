"""Every feature."""

import json
from collections.abc import Callable, Iterable
from functools import lru_cache

from msgspec.structs import replace

from loadgen.model.request import CANARY as CANARY_KIND
from loadgen.model.request import CONTROL, Request
from loadgen.model.spec import FeatureValue, RequestSpec, Wave
from loadgen.workload.features import clients, lengths
from loadgen.workload.features.clients import APIS, BURST, MODELS
from loadgen.workload.features.feature import Feature, RequestDraft, Scope
from loadgen.workload.features.fields import (
    CHOICES,
    GREEDY,
    IMAGES_FEATURE,
    LOGIT_BIAS,
    LOGPROBS,
    NON_ASCII,
    PENALTIES,
    SAMPLING,
    SCHEMA,
    SEED,
    STOP,
    TOOLS,
)
from loadgen.workload.features.lengths import BLOCKS, FORCED_LENGTH, MULTI_TURN, SAME_PROMPT, SHARED_PREFIX
from loadgen.workload.lengths import longest_prompt

# What features are laid over, where that is not filler. They come and go as features do, and have no name in flags.


OWN_TEXT = "own text"


def _lay_own(draft: RequestDraft, variant: str, place: int) -> None:
    """The touch holds only the request's place, so no stored file holds a user's words twice."""
    if not (own := draft.scope.user_requests):
        return
    request = own[place % len(own)]
    if variant == OWN_TEXT:
        draft.own = request
        draft.prompt = max(draft.prompt, request.input_tokens)
    elif variant in request.params:
        draft.params[variant] = request.params[variant]
        draft.own_fields |= request.own_text
        draft.extra += request.tool_tokens if variant == "tools" else 0


def _make_canary(draft: RequestDraft, variant: str, value: None) -> None:
    draft.canary = True


WORKLOAD = Feature("workload", apply=_lay_own)
CANARY = Feature("canary", apply=_make_canary, requires=GREEDY.feature)


def user_spec(scope: Scope, place: int) -> RequestSpec:
    """Its text and each of its fields can be taken away by itself."""
    request = scope.user_requests[place]
    variants = [name for name in request.params if name not in scope.fixed]
    if request.own_text:
        variants.append(OWN_TEXT)
    feature_values = tuple(FeatureValue(WORKLOAD.name, variant, json.dumps(place)) for variant in sorted(variants))
    text_tokens = request.input_tokens - request.tool_tokens - request.image_tokens
    return RequestSpec(
        prompt=text_tokens, answer=request.output_tokens or scope.small.answer, feature_values=feature_values
    )


def spec_like(request: Request, scope: Scope) -> RequestSpec:
    """Return the nearest recipe to a request that loadgen wrote for itself, such as a probe."""
    feature_values = FORCED_LENGTH.feature_values(scope) if request.forced else []
    if request.kind == CANARY_KIND or request.params.get("temperature") == 0:
        feature_values = [*feature_values, GREEDY]
    prompt = max(scope.small.prompt, request.input_tokens)
    answer = request.output_tokens or scope.small.answer
    return RequestSpec(
        prompt=prompt, answer=answer, feature_values=tuple(sorted(feature_values)), brief=request.kind == CONTROL
    )


def canary_spec(scope: Scope, beside: RequestSpec | None = None) -> RequestSpec:
    """It asks the same adapter as the request that it stands `beside`."""
    adapters = (
        [feature_value for feature_value in beside.feature_values if feature_value.feature == MODELS.name]
        if beside
        else []
    )
    return replace(scope.small, feature_values=(FeatureValue(CANARY.name, CANARY.name), *adapters, GREEDY))


# Every feature.


# They are laid in this order. The route decides how fields are spelt, and an edge is fitted to all that came before.
FEATURES = (
    APIS,
    MODELS,
    SAMPLING,
    PENALTIES,
    SEED,
    LOGIT_BIAS,
    CHOICES,
    LOGPROBS,
    STOP,
    SCHEMA,
    TOOLS,
    IMAGES_FEATURE,
    NON_ASCII,
    SHARED_PREFIX,
    SAME_PROMPT,
    MULTI_TURN,
    clients.CANCEL,
    clients.SLOW_READER,
    clients.UNSTREAMED,
    clients.BURST,
    lengths.FORCED_LENGTH,
    lengths.ONE_TOKEN,
    lengths.LONG_ANSWER,
    lengths.LONG_PROMPT,
    lengths.BLOCK_EDGE,
    lengths.WINDOW_EDGE,
)
NAMES = tuple(feature.name for feature in FEATURES)
BY_NAME = {feature.name: feature for feature in (WORKLOAD, *FEATURES, CANARY)}


# Read and edit recipes, by what their features say of themselves.


Variant = tuple[str, str]  # a feature, and one of its ways
SMALLEST_BURST = 4  # fewer at once are only neighbours
_ORDER = {name: place for place, name in enumerate(BY_NAME)}
_OFF_THE_EDGE = 3  # tokens: past the edge and its two sides
_DRAFTS_KEPT = 1024


def kind_of(spec: RequestSpec) -> RequestSpec:
    """Requests of one kind differ only in their words and their time."""
    return replace(spec, at=0.0)


def variants_of(spec: RequestSpec) -> set[Variant]:
    return {(feature_value.feature, feature_value.variant) for feature_value in spec.feature_values}


def with_feature_values(spec: RequestSpec, feature_values: Iterable[FeatureValue]) -> RequestSpec:
    """A later touch takes the place of one of the same way."""
    by_way = {
        (feature_value.feature, feature_value.variant): feature_value
        for feature_value in (*spec.feature_values, *feature_values)
    }
    return replace(spec, feature_values=tuple(sorted(by_way.values())))


def filter_features(spec: RequestSpec, keeps: Callable[[FeatureValue], bool]) -> RequestSpec:
    """What requires a feature goes with it."""
    kept = [feature_value for feature_value in spec.feature_values if keeps(feature_value)]
    left = {"", *(feature_value.feature for feature_value in kept)}
    return replace(
        spec,
        feature_values=tuple(
            feature_value for feature_value in kept if BY_NAME[feature_value.feature].requires in left
        ),
    )


def is_forced_past_end(spec: RequestSpec) -> bool:
    """Its answer is forced to go on past what would end it."""
    features = [BY_NAME[feature_value.feature] for feature_value in spec.feature_values]
    return FORCED_LENGTH in features and any(feature.ends_answer for feature in features)


def features_of(spec: RequestSpec, scope: Scope) -> set[str]:
    touched = {
        feature_value.feature
        for feature_value in spec.feature_values
        if feature_value != GREEDY and feature_value.feature in NAMES
    }
    return touched | {feature.name for feature in FEATURES if feature.shows_in and feature.shows_in(spec, scope)}


def features_in(wave: Wave, scope: Scope) -> set[str]:
    found = set().union(*(features_of(spec, scope) for spec in wave))
    if len(wave) >= SMALLEST_BURST and not any(spec.at for spec in wave):
        found.add(BURST.name)
    return found


@lru_cache(_DRAFTS_KEPT)
def draft_of(spec: RequestSpec, scope: Scope) -> RequestDraft:
    """With all of its touches laid, and made to fit the window. It is shared, so it is only to be read."""
    draft = RequestDraft(
        scope=scope,
        protocol=scope.protocol,
        prompt=spec.prompt,
        answer=min(spec.answer, scope.window - scope.small.prompt - _OFF_THE_EDGE),
        at=spec.at,
        params=dict(scope.fixed),
        stream=scope.endpoint.dialect.stream,
        plain=spec.plain,
        brief=spec.brief,
    )
    for feature_value in sorted(spec.feature_values, key=lambda feature_value: _ORDER[feature_value.feature]):
        BY_NAME[feature_value.feature].apply(draft, feature_value.variant, json.loads(feature_value.value))
    if not draft.exact:
        _keep_off_edges(draft)
    return draft


def _keep_off_edges(draft: RequestDraft) -> None:
    """Only a feature puts a request on an edge, so that taking the feature away takes the edge away."""
    scope = draft.scope
    room = min(scope.window, longest_prompt(scope.endpoint.calibration) + draft.answer)
    room -= draft.extra + 2 * _OFF_THE_EDGE
    draft.prompt = max(scope.small.prompt, min(draft.prompt, room - draft.answer))
    draft.answer = max(1, min(draft.answer, room - draft.prompt))
    if (draft.prompt + 1) % BLOCKS[0] < _OFF_THE_EDGE:
        draft.prompt += _OFF_THE_EDGE
