"""Tries each feature alone, to learn which ones the server supports and how fast it is."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field

from msgspec.structs import replace

from loadgen.commands.hunt.failures import SpecResult
from loadgen.commands.hunt.recheck import HuntRecheck
from loadgen.commands.hunt.runner import Attempt, PlanRunner
from loadgen.model.signature import ANSWER
from loadgen.model.spec import FeatureValue, Plan, RequestSpec
from loadgen.protocols.faults import is_refusal
from loadgen.workload.features.feature import Feature
from loadgen.workload.features.fields import GREEDY
from loadgen.workload.features.lengths import CLEAR_OF_EDGE, LONG_PROMPT, WINDOW_EDGE
from loadgen.workload.features.table import FEATURES, with_feature_values

_BASELINE_REQUESTS = 12  # enough good answers to show later that the server has begun to answer wrongly
_PROMPT_GROWTH = 3  # each long prompt is this many times the last, so that none takes far longer than predicted
_ENDED_EARLY = 0.5  # of the output limit
# Every value is tried for this long, or for this share of the hunt. A slow server must leave time for the episodes.
_THOROUGH_S = 10.0
_THOROUGH_SHARE = 0.1


@dataclass
class SupportedFeatures:
    """What the survey found. Both mappings are keyed by a feature's name."""

    feature_values: dict[str, list[FeatureValue]] = field(default_factory=dict)  # those that the server accepts
    unsupported: dict[str, str | None] = field(default_factory=dict)  # its refusal, or None if nothing could be sent
    takes_greedy: bool = False


class Survey:
    """Sends one request at a time to the idle server. A refusal marks a value as unsupported."""

    def __init__(
        self,
        runner: PlanRunner,
        recheck: HuntRecheck,
        longest_s: float,
        is_safe: Callable[[Plan], bool],
        on_failure: Callable[[Attempt], Awaitable[None]],
    ) -> None:
        """A request is skipped if it should take more than `longest_s`, or if it hits a known bug by `is_safe`."""
        self._runner = runner
        self._recheck = recheck
        self._longest_s = longest_s
        self._is_safe = is_safe
        self._on_failure = on_failure
        self._small = runner.scope.small
        self._began_s = runner.executor.now()

    async def run(self, wanted: Collection[str]) -> SupportedFeatures:
        supported = SupportedFeatures()
        for _ in range(_BASELINE_REQUESTS):
            await self._send(self._small)
        greedy = with_feature_values(self._small, [GREEDY])
        supported.takes_greedy = await self._refusal_of(GREEDY) is None and self._is_safe(Plan(((greedy,),)))
        if self._runner.scope.generates:
            await self._try_one_word_answer()
        await self._time_prompts(whole_window=LONG_PROMPT.name in wanted or WINDOW_EDGE.name in wanted)
        for feature in FEATURES:
            if feature.name in wanted:
                await self._try_feature(feature, supported)
        return supported

    async def _try_feature(self, feature: Feature, supported: SupportedFeatures) -> None:
        refusals: dict[FeatureValue, str | None] = {}
        for value in feature.feature_values(self._runner.scope):
            is_variant_accepted = any(each.variant == value.variant and said is None for each, said in refusals.items())
            refusals[value] = None if is_variant_accepted and self._is_late else await self._refusal_of(value)
        accepted = [value for value, refusal in refusals.items() if refusal is None]
        if accepted or (feature.detect and feature.suits(self._runner.scope)):
            supported.feature_values[feature.name] = accepted
        else:
            supported.unsupported[feature.name] = next(iter(refusals.values()), None)

    @property
    def _is_late(self) -> bool:
        """True once one accepted value must stand for its whole variant. An episode will meet any that is refused."""
        return self._runner.executor.now() - self._began_s > max(_THOROUGH_S, _THOROUGH_SHARE * self._runner.end_s)

    async def _refusal_of(self, value: FeatureValue) -> str | None:
        """Send a small request with this value, and return the server's message if it refuses."""
        result = await self._send(with_feature_values(self._small, [value]))
        return result.record.said if result and is_refusal(result.record) else None

    async def _try_one_word_answer(self) -> None:
        spec = replace(self._small, answer=self._runner.scope.long_answer, brief=True)
        if result := await self._send_for_answer(spec):
            self._runner.latency.obeys_one_word = (result.record.output_tokens or 0) < _ENDED_EARLY * spec.answer

    async def _time_prompts(self, whole_window: bool) -> None:
        scope = self._runner.scope
        longest = int(CLEAR_OF_EDGE * scope.window) - self._small.answer if whole_window else scope.long_prompt - 1
        tokens = self._small.prompt
        while tokens < longest:
            tokens = min(longest, _PROMPT_GROWTH * tokens)
            result = await self._send_for_answer(replace(self._small, prompt=tokens))
            if not result:
                return
            self._runner.latency.learn_from_prompt(result.record)

    async def _send_for_answer(self, spec: RequestSpec) -> SpecResult | None:
        result = await self._send(spec)
        return result if result and result.record.outcome == "ok" else None

    async def _send(self, spec: RequestSpec) -> SpecResult | None:
        """Return None if the request was skipped, or if it met a failure that is more than a refusal."""
        plan = Plan(((spec,),))
        if not self._is_safe(plan) or (spec != self._small and self._runner.latency.plan_s(plan) > self._longest_s):
            return None
        attempt = await self._runner.send_alone(spec)
        result = next(iter(attempt.results), None)
        is_refused = result and is_refusal(result.record)
        failures = [failure.signature for failure in attempt.failures if failure.signature.family != ANSWER]
        if any(signature.lasting or not is_refused for signature in failures):
            await self._on_failure(attempt)
            return None
        if result:
            await self._recheck.note_alone(result)
        return result
