"""A hunt's plans and findings, in words."""

import json
from collections import Counter

from loadgen.model.failure import Failure
from loadgen.model.recipe import Plan, Recipe, Touch, Trail
from loadgen.text import one_line
from loadgen.units import plural
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.recipes import draft_of, features_in
from loadgen.workload.features.sampling import GREEDY
from loadgen.workload.features.table import BY_NAME

_KINDS_LISTED = 4
_VALUE_WIDTH = 50
_WORDS_WIDTH = 90
_OUTCOMES = {
    "crash": "Crash",
    "hang": "Hang",
    "drop": "Dropped connection",
    "truncated": "Answer cut off",
    "malformed": "Broken response",
    "corrupted": "Another request's text in an answer",
    "empty": "Empty answer",
    "garbage": "Garbage answer",
    "short": "Short answer",
    "schema": "Answer breaks its schema",
    "choices": "Missing choices",
    "logprobs": "Missing or NaN logprobs",
    "stop": "Answer runs past its stop string",
    "usage": "Wrong token counts",
    "vectors": "Missing or NaN vectors",
    "drift": "Answer differs from the idle server's",
}
# By feature, or by one of its ways. Any other is a field, and is shown as one.
_TOUCHES = {
    "cancel queued": "a hang-up as soon as it is sent",
    "cancel prefill": "a hang-up before the first token",
    "cancel mid-stream": "a hang-up at token {value}",
    "cancel together": "a hang-up at a set moment",
    "slow-reader": "a client that stops reading for {value} s",
    "unstreamed": "no streaming",
    "shared-prefix": "a shared opening",
    "same-prompt": "the very same prompt",
    "multi-turn": "{value} turns",
    "window-edge": "a prompt that fills the window",
    "block-edge exact": "a length that is a multiple of {value}",
    "block-edge under": "a length one under a multiple of {value}",
    "block-edge over": "a length one over a multiple of {value}",
    "one-token": "max_tokens=1",
    "forced-length": "a forced length",
    "choices inputs": "{value} inputs",
    "logprobs": "logprobs",
    "schema": "a JSON response_format",
    "tools": "a tool ({value})",
    "images": "an image",
    "non-ascii": "non-ASCII text ({value})",
    "apis": "the {value} API",
    "canary": "a known answer",
    "workload": "the workload's {way}",
}


def features_of(plan: Plan, scope: Scope) -> list[str]:
    return sorted(set().union(*(features_in(wave, scope) for wave in plan.waves)))


def title(trail: Trail, failure: Failure, scope: Scope, shrunk: bool) -> str:
    symptom = trail.symptom
    if symptom.family == "error":
        what = (
            "Every request fails" if symptom.lasting else f"HTTP {failure.status} error".replace("HTTP 200", "Stream")
        )
    else:
        what = _OUTCOMES[symptom.words.partition("/")[0] if symptom.family == "answer" else symptom.family]
    if symptom.sentinel:
        what += " for good"
    if shrunk:
        what += _when(trail, scope)
    said = failure.server_said if symptom.family == "crash" else failure.message if symptom.family == "error" else None
    return f"{what}: {one_line(said, _WORDS_WIDTH)}" if said else what


def _when(trail: Trail, scope: Scope) -> str:
    plan = trail.plan
    features = [name for name in features_of(plan, scope) if name != "burst"]
    using = f" with {', '.join(features)}" if features else ""
    if plan.size == 1:
        return using or " now and then"
    if plan.size == plan.width:
        return f" at {plan.size:,} requests{using}"
    return f" after {plan.size:,} requests{using}"


def needs(trail: Trail, scope: Scope) -> str:
    """Reads on from "The failure"."""
    plan = trail.plan
    if plan.size == 1:
        said = f"needs no load, as one request is enough: {_groups(trail, scope)}"
    else:
        said = f"needs {plan.size:,} requests {_timing(plan)}: {_groups(trail, scope)}"
    if any(hazard.tokens for hazard in trail.hazards):
        said += "; it is a budget of tokens in flight, however they are spread"
    if trail.symptom.sentinel:
        said += "; answers then stay wrong until a restart"
    if trail.tries > 1:
        said += "; it does not show every time"
    return said if trail.minimal else f"{said}; shrinking was cut short, so a smaller case may exist"


def _timing(plan: Plan) -> str:
    if plan.width == 1:
        return "one after another"
    if plan.width < plan.size:
        return f"in {plural(len(plan.waves) * plan.times, 'wave')}"
    return "a moment apart" if any(recipe.at for recipe in plan.recipes) else "at once"


def _groups(trail: Trail, scope: Scope) -> str:
    plan = trail.plan
    counts = Counter(" and ".join(_traits(recipe, trail, scope)) for recipe in plan.recipes)
    groups = [_group(traits, count * plan.times) for traits, count in counts.items()]
    if len(groups) > _KINDS_LISTED:
        groups[_KINDS_LISTED:] = ["others"]
    return ", and ".join(groups)


def _group(traits: str, count: int) -> str:
    if count == 1:
        return f"one with {traits}" if traits else "any small request"
    return f"{count:,} with {traits}" if traits else f"{count:,} small ones"


def _traits(recipe: Recipe, trail: Trail, scope: Scope) -> list[str]:
    """Where answers are read, requests are greedy whether the failure needs that or not."""
    draft = draft_of(recipe, scope)
    needed = {way for hazard in trail.hazards for need in hazard.needs for way in need.ways}
    needs_greedy = (GREEDY.feature, GREEDY.way) in needed and not draft.canary and scope.generates
    touches = [touch for touch in recipe.touches if touch != GREEDY or needs_greedy]
    required = {BY_NAME[touch.feature].requires for touch in touches}
    traits = [_touch(touch) for touch in touches if touch.feature not in required]
    if recipe.prompt > scope.small.prompt:
        traits.append(f"a prompt of {draft.prompt:,} tokens")
    if recipe.answer > scope.small.answer and scope.generates:
        traits.append(f"max_tokens={draft.answer}")
    return traits


def _touch(touch: Touch) -> str:
    if wording := _TOUCHES.get(f"{touch.feature} {touch.way}") or _TOUCHES.get(touch.feature):
        return one_line(wording.format(way=touch.way, value=json.loads(touch.value)), _VALUE_WIDTH)
    return one_line(f"{touch.way}={touch.value}", _VALUE_WIDTH)


def irrelevant(original: Plan, trail: Trail, scope: Scope) -> tuple[str, ...]:
    """What the episode had, and the failure showed without."""
    plan = trail.plan
    kept = {(touch.feature, touch.way) for recipe in plan.recipes for touch in recipe.touches}
    touches = {(touch.feature, touch.way): touch for recipe in original.recipes for touch in recipe.touches}
    phrases = [_touch(touch) for way, touch in sorted(touches.items()) if way not in kept and way[0] != "canary"]
    for what, length in (("prompts", "prompt"), ("limits on the answer", "answer")):
        before, after = (max(getattr(recipe, length) for recipe in each.recipes) for each in (original, plan))
        if after < before:
            phrases.append(f"longer {what} (up to {before:,} tokens)")
    if plan.width < original.width:
        phrases.append(f"more requests at once (up to {original.width:,})")
    if all(recipe.plain for recipe in plan.recipes):
        phrases.append("the words of the prompts")
    return tuple(phrases)
