"""A hunt's plans and findings, in words."""

import json
from collections import Counter
from pathlib import Path

from loadgen.config.options import as_flag
from loadgen.errors import Inconclusive, StopReason, UsageError
from loadgen.model.endpoint import Dialect
from loadgen.model.failure import Failure
from loadgen.model.hunt import StoredFinding
from loadgen.model.signature import FailureSignature
from loadgen.model.spec import FeatureValue, Plan, RequestSpec
from loadgen.report.reasons import how_it_looked
from loadgen.text import one_line
from loadgen.units import plural
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.fields import GREEDY
from loadgen.workload.features.table import BY_NAME, draft_of, features_in

# A hunt's plans and findings, in words.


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
_FEATURE_VALUES = {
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


def title(stored_finding: StoredFinding, failure: Failure, scope: Scope, shrunk: bool) -> str:
    symptom = stored_finding.symptom
    if symptom.family == "error":
        what = (
            "Every request fails" if symptom.lasting else f"HTTP {failure.status} error".replace("HTTP 200", "Stream")
        )
    else:
        what = _OUTCOMES[symptom.words.partition("/")[0] if symptom.family == "answer" else symptom.family]
    if symptom.sentinel:
        what += " for good"
    if shrunk:
        what += _when(stored_finding, scope)
    said = failure.server_said if symptom.family == "crash" else failure.message if symptom.family == "error" else None
    return f"{what}: {one_line(said, _WORDS_WIDTH)}" if said else what


def _when(stored_finding: StoredFinding, scope: Scope) -> str:
    plan = stored_finding.plan
    features = [name for name in features_of(plan, scope) if name != "burst"]
    using = f" with {', '.join(features)}" if features else ""
    if plan.size == 1:
        return using or " now and then"
    if plan.size == plan.width:
        return f" at {plan.size:,} requests{using}"
    return f" after {plan.size:,} requests{using}"


def needs(stored_finding: StoredFinding, scope: Scope) -> str:
    """Reads on from "The failure"."""
    plan = stored_finding.plan
    if plan.size == 1:
        said = f"needs no load, as one request is enough: {_groups(stored_finding, scope)}"
    else:
        said = f"needs {plan.size:,} requests {_timing(plan)}: {_groups(stored_finding, scope)}"
    if any(avoid_rule.tokens for avoid_rule in stored_finding.avoid_rules):
        said += "; it is a budget of tokens in flight, however they are spread"
    if stored_finding.symptom.sentinel:
        said += "; answers then stay wrong until a restart"
    if stored_finding.tries > 1:
        said += "; it does not show every time"
    return said if stored_finding.minimal else f"{said}; shrinking was cut short, so a smaller case may exist"


def _timing(plan: Plan) -> str:
    if plan.width == 1:
        return "one after another"
    if plan.width < plan.size:
        return f"in {plural(len(plan.waves) * plan.times, 'wave')}"
    return "a moment apart" if any(spec.at for spec in plan.specs) else "at once"


def _groups(stored_finding: StoredFinding, scope: Scope) -> str:
    plan = stored_finding.plan
    counts = Counter(" and ".join(_traits(spec, stored_finding, scope)) for spec in plan.specs)
    groups = [_group(traits, count * plan.times) for traits, count in counts.items()]
    if len(groups) > _KINDS_LISTED:
        groups[_KINDS_LISTED:] = ["others"]
    return ", and ".join(groups)


def _group(traits: str, count: int) -> str:
    if count == 1:
        return f"one with {traits}" if traits else "any small request"
    return f"{count:,} with {traits}" if traits else f"{count:,} small ones"


def _traits(spec: RequestSpec, stored_finding: StoredFinding, scope: Scope) -> list[str]:
    """Where answers are read, requests are greedy whether the failure needs that or not."""
    draft = draft_of(spec, scope)
    needed = {
        variant
        for avoid_rule in stored_finding.avoid_rules
        for condition in avoid_rule.conditions
        for variant in condition.variants
    }
    needs_greedy = (GREEDY.feature, GREEDY.variant) in needed and not draft.canary and scope.generates
    feature_values = [feature_value for feature_value in spec.feature_values if feature_value != GREEDY or needs_greedy]
    required = {BY_NAME[feature_value.feature].requires for feature_value in feature_values}
    traits = [
        _feature_value(feature_value) for feature_value in feature_values if feature_value.feature not in required
    ]
    if spec.prompt > scope.small.prompt:
        traits.append(f"a prompt of {draft.prompt:,} tokens")
    if spec.answer > scope.small.answer and scope.generates:
        traits.append(f"max_tokens={draft.answer}")
    return traits


def _feature_value(feature_value: FeatureValue) -> str:
    if wording := _FEATURE_VALUES.get(f"{feature_value.feature} {feature_value.variant}") or _FEATURE_VALUES.get(
        feature_value.feature
    ):
        return one_line(
            wording.format(variant=feature_value.variant, value=json.loads(feature_value.value)), _VALUE_WIDTH
        )
    return one_line(f"{feature_value.variant}={feature_value.value}", _VALUE_WIDTH)


def irrelevant(original: Plan, stored_finding: StoredFinding, scope: Scope) -> tuple[str, ...]:
    """What the episode had, and the failure showed without."""
    plan = stored_finding.plan
    kept = {
        (feature_value.feature, feature_value.variant) for spec in plan.specs for feature_value in spec.feature_values
    }
    feature_values = {
        (feature_value.feature, feature_value.variant): feature_value
        for spec in original.specs
        for feature_value in spec.feature_values
    }
    phrases = [
        _feature_value(feature_value)
        for variant, feature_value in sorted(feature_values.items())
        if variant not in kept and variant[0] != "canary"
    ]
    for what, length in (("prompts", "prompt"), ("limits on the answer", "answer")):
        before, after = (max(getattr(spec, length) for spec in each.specs) for each in (original, plan))
        if after < before:
            phrases.append(f"longer {what} (up to {before:,} tokens)")
    if plan.width < original.width:
        phrases.append(f"more requests at once (up to {original.width:,})")
    if all(spec.plain for spec in plan.specs):
        phrases.append("the words of the prompts")
    return tuple(phrases)


# What is said while a hunt goes on, and why one cannot.


SURVEYING = "trying each feature alone"
EDGES_ARE_NEAR = (
    "Prompts cannot be made to an exact length here, so window-edge and block-edge come near their edges and may "
    "never hit them."
)
_SAID = 160
_NOT_ASKED = {
    "window-edge": "the server does not tell its window; state it with --context-window",
    "forced-length": "the server takes no field that forces a length",
    "one-token": "the server gives no answer so short",
    "models": "the server lists no adapter of this model",
    "apis": "no other route takes the same requests",
    "slow-reader": "answers are not streamed",
    "unstreamed": "no answer is streamed anyway",
}
_FAMILIES = {"crash": "a crash", "hang": "a hang", "drop": "a dropped connection", "error": "an error"}


def why_unsupported(feature: str, said: str | None) -> str:
    if said is not None:
        return f"refused: {one_line(said, _SAID)}"
    return _NOT_ASKED.get(feature, "this API or model has no input for it, or --param has set it")


def surveyed(features: int, unsupported: list[str]) -> str:
    rest = f" It does not take {', '.join(unsupported)}." if unsupported else ""
    return f"The server takes {plural(features, 'feature')}.{rest}"


def episode(number: int, plan: Plan, features: list[str]) -> str:
    return f"episode {number:,}: {plural(plan.size, 'request')}, {', '.join(features) or 'plain'}"


def investigating(symptom: FailureSignature) -> str:
    return f"looking into {_FAMILIES.get(symptom.family, 'a wrong answer')}"


def habit(check: str) -> str:
    looked = how_it_looked(check.partition("/")[0])
    return f"Some answers {looked} with nothing else in flight. That counts only where other requests make it worse."


def unexplained(check: str) -> str:
    return f"Some answers {how_it_looked(check)}. That did not happen again on a recheck, so it is not counted."


def lost_at_the_end() -> Inconclusive:
    return Inconclusive(
        "The server had not come back when the time ran out.",
        "Let loadgen restart it with --server-cmd or --restart-cmd.",
        StopReason.SERVER_NOT_RECOVERED,
    )


def no_time_for_preflight() -> Inconclusive:
    return Inconclusive(
        "The time ran out before the server had answered preflight's requests.",
        "If it is slow to start, give a longer --duration. If it hangs, a shorter --first-token-timeout shows that.",
        StopReason.NEVER_READY,
    )


def known_elsewhere(dialect: Dialect) -> str:
    return (
        f"--known is a hunt of {dialect.model} on the {dialect.api} API. "
        "A finding that is mended here may still show there."
    )


def no_features() -> UsageError:
    return UsageError("No feature is left to hunt with.", "Check --only and --skip. burst needs a concurrency of 4.")


def not_a_hunt(folder: Path, command: str) -> UsageError:
    return UsageError(f"--known: {folder} is a {command}, not a hunt.", "Give the folder of an earlier hunt.")


def judges_no_rates(option: str) -> UsageError:
    message = f"A hunt judges each request by itself, so it takes no {as_flag(option)}."
    return UsageError(message, "Set an error aside with --allow. For speed and error rates, use soak.")
