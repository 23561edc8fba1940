"""Try each feature alone, to learn what the server takes and how long it takes over it."""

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

_PLAIN_REQUESTS = 12  # enough to tell later that answers have gone wrong for good
_GROWTH = 3  # of each long prompt over the last, so that none takes far longer than expected
_ENDED_EARLY = 0.5  # of its limit
# Every value is tried for this long, or for this share of the hunt. A slow server must leave time for episodes.
_THOROUGH_S = 10.0
_THOROUGH_SHARE = 0.1


@dataclass
class SupportedFeatures:
    feature_values: dict[str, list[FeatureValue]] = field(
        default_factory=dict
    )  # by feature, the variants that the server takes
    unsupported: dict[str, str | None] = field(default_factory=dict)  # with the server's words, where it was asked
    takes_greedy: bool = False


class Survey:
    def __init__(
        self,
        runner: PlanRunner,
        habits: HuntRecheck,
        longest_s: float,
        is_safe: Callable[[Plan], bool],
        follow: Callable[[Attempt], Awaitable[None]],
    ) -> None:
        """`follow` looks into a failure. `longest_s`: no request is sent that should take longer."""
        self._runner = runner
        self._recheck = habits
        self._longest_s = longest_s
        self._is_safe = is_safe
        self._follow = follow
        self._small = runner.scope.small
        self._began_s = runner.executor.now()

    async def run(self, wanted: Collection[str]) -> SupportedFeatures:
        menu = SupportedFeatures()
        for _ in range(_PLAIN_REQUESTS):
            await self._send(self._small)
        menu.takes_greedy = await self._refusal(GREEDY) is None and self._is_safe(_single(self._with(GREEDY)))
        if self._runner.scope.generates:
            await self._time_answers()
        await self._time_prompts(whole_window=LONG_PROMPT.name in wanted or WINDOW_EDGE.name in wanted)
        for feature in FEATURES:
            if feature.name in wanted:
                await self._try(feature, menu)
        return menu

    async def _try(self, feature: Feature, menu: SupportedFeatures) -> None:
        refusals: dict[FeatureValue, str | None] = {}
        for feature_value in feature.feature_values(self._runner.scope):
            is_way_taken = any(
                other.variant == feature_value.variant and said is None for other, said in refusals.items()
            )
            refusals[feature_value] = None if is_way_taken and self._is_late else await self._refusal(feature_value)
        taken = [feature_value for feature_value, refusal in refusals.items() if refusal is None]
        if taken or (feature.shows_in and feature.suits(self._runner.scope)):
            menu.feature_values[feature.name] = taken
        else:
            menu.unsupported[feature.name] = next(iter(refusals.values()), None)

    @property
    def _is_late(self) -> bool:
        """Then one value stands for all of its way. An episode will meet any that is refused."""
        return self._runner.executor.now() - self._began_s > max(_THOROUGH_S, _THOROUGH_SHARE * self._runner.end_s)

    def _with(self, feature_value: FeatureValue) -> RequestSpec:
        return with_feature_values(self._small, [feature_value])

    async def _refusal(self, feature_value: FeatureValue) -> str | None:
        result = await self._send(self._with(feature_value))
        return result.record.said if result and is_refusal(result.record) else None

    async def _time_answers(self) -> None:
        pace = self._runner.latency
        long = replace(self._small, answer=self._runner.scope.long_answer, brief=True)
        if result := await self._answered(long):
            pace.ends_briefly = (result.record.output_tokens or 0) < _ENDED_EARLY * long.answer

    async def _time_prompts(self, whole_window: bool) -> None:
        scope = self._runner.scope
        pace = self._runner.latency
        longest = int(CLEAR_OF_EDGE * scope.window) - self._small.answer if whole_window else scope.long_prompt - 1
        tokens = self._small.prompt
        while tokens < longest:
            tokens = min(longest, _GROWTH * tokens)
            result = await self._answered(replace(self._small, prompt=tokens))
            if not result:
                return
            pace.learn_alone(result.record)

    async def _answered(self, spec: RequestSpec) -> SpecResult | None:
        result = await self._send(spec)
        return result if result and result.record.outcome == "ok" else None

    async def _send(self, spec: RequestSpec) -> SpecResult | None:
        """None if it was left out."""
        plan = _single(spec)
        if not self._is_safe(plan) or (spec != self._small and self._runner.latency.plan_s(plan) > self._longest_s):
            return None
        attempt = await self._runner.send_alone(spec)
        result = next(iter(attempt.results), None)
        failures = [shown for shown in attempt.failures if shown.symptom.family != ANSWER]
        if any(shown.symptom.lasting or not (result and is_refusal(result.record)) for shown in failures):
            await self._follow(attempt)
            return None
        if result:
            await self._recheck.note_alone(result)
        return result


def _single(spec: RequestSpec) -> Plan:
    return Plan(((spec,),))
