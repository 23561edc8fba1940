"""The whole hunt: recheck what is known, survey, and then one episode after another until the time is up."""

import json
from dataclasses import dataclass
from random import Random

import anyio

from loadgen.commands.hunt.avoidance import Avoidance, breaks_rule, matches_any_request
from loadgen.commands.hunt.episodes import EpisodeGenerator
from loadgen.commands.hunt.failures import SpecResult
from loadgen.commands.hunt.known_bugs import Bug, KnownBugs
from loadgen.commands.hunt.recheck import HuntRecheck
from loadgen.commands.hunt.runner import CLEAR_HANG_S, PlanRunner, Waiting
from loadgen.commands.hunt.survey import SupportedFeatures, Survey
from loadgen.commands.hunt.triage import HuntListener, Triage
from loadgen.model.executor import Executor, ServerCheck
from loadgen.model.signature import ANSWER
from loadgen.model.spec import Plan
from loadgen.workload.features.clients import BURST, MODELS
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.fields import GREEDY, LOGPROBS
from loadgen.workload.features.lengths import LONG_ANSWER, LONG_PROMPT
from loadgen.workload.features.table import NAMES, with_feature_values

_LONGEST_SHARE = 1 / 40  # of the hunt, for one episode, within these bounds
_LONGEST_S = (4.0, 180.0)
_LAST_SHARE = 1 / 10  # no episode starts in the last seconds, where a hang could not be told
# A server is restarted only to be given more of what wears it once that has paid off this many times, and ever less
# often, so that it also gets old.
_REFRESH_TIMES = 30
_REFRESH_GROWTH = 1.5
_SHORTEST_LIFE_S = 20.0
_ADAPTERS_WITH_CANARIES = 2  # each takes eight requests to learn, and two are enough to mix


@dataclass(frozen=True)
class HuntConfig:
    """What to hunt for, and what is known already."""

    features: tuple[str, ...]
    max_concurrency: int  # requests in one wave
    end_s: float
    hang_s: float  # the silence that is a hang, on a server with nothing to do
    first_index: int  # no earlier sitting has used it, or any above
    bugs: list[Bug]
    to_retest: list[Bug]  # those of them that an earlier hunt found
    interrupted: list[Bug]  # those that were being looked into
    met: frozenset[tuple[str, str]] = frozenset()
    from_preflight: tuple[tuple[SpecResult, ServerCheck], ...] = ()  # its requests that failed


class Hunter:
    def __init__(self, executor: Executor, scope: Scope, writer: HuntListener, brief: HuntConfig) -> None:
        self._brief = brief
        self._writer = writer
        self._rng = Random(f"{scope.seed} {brief.first_index}")
        self._runner = PlanRunner(executor, scope, brief.first_index, brief.hang_s, brief.end_s)
        self._recheck = HuntRecheck(self._runner)
        self._known_bugs = KnownBugs(scope, brief.bugs)
        self._avoidance = Avoidance(scope, self._rng)
        self._follow_up = Triage(self._runner, self._recheck, self._known_bugs, writer, brief.max_concurrency)
        self._runner.on_fresh = self._avoidance.on_fresh
        self._runner.on_wave = lambda wave: self._avoidance.on_wave(wave, self._known_bugs.avoid_rules)
        shortest_s, longest_s = _LONGEST_S
        self._longest_s = min(longest_s, max(shortest_s, _LONGEST_SHARE * brief.end_s))
        self._life_s = _SHORTEST_LIFE_S
        for result, server_check in brief.from_preflight:
            self._runner.add_unplanned_failure(result, server_check)

    async def hunt(self) -> None:
        try:
            await self._hunt()
        finally:
            self._follow_up.leave_open()

    async def _hunt(self) -> None:
        brief = self._brief
        unfinished = [bug for bug in self._known_bugs.of("finding") if not bug.stored_finding.finished]
        await self._retest(answers=False)
        await self._catch_up(unfinished, answers=False)  # first, or the survey would run into them again
        await self._follow_up.follow()
        menu = await self._survey()
        await self._retest(answers=True)  # now that habits and canaries are known
        await self._catch_up(unfinished, answers=True)
        composer = EpisodeGenerator(self._runner, menu, brief.max_concurrency, self._longest_s, self._rng)
        composer.met.update(brief.met)
        while self._runner.left_s > min(CLEAR_HANG_S, _LAST_SHARE * brief.end_s):
            await anyio.lowlevel.checkpoint()
            await self._episode(composer)

    async def _retest(self, answers: bool) -> None:
        for bug in self._brief.to_retest:
            if (bug.stored_finding.symptom.family == ANSWER) == answers:
                await self._follow_up.recheck(bug)

    async def _catch_up(self, unfinished: list[Bug], answers: bool) -> None:
        """With what was left half done when the hunt was stopped."""
        for bug in (*unfinished, *self._brief.interrupted):
            settled = bug not in self._known_bugs.bugs  # a suspect that has shown again since
            if settled or (bug.stored_finding.symptom.family == ANSWER) != answers:
                continue
            if bug.status == "finding":
                await self._follow_up.finish(bug)
            else:
                await self._follow_up.take_up(bug)

    async def _survey(self) -> SupportedFeatures:
        runner = self._runner
        scope = runner.scope
        self._writer.on_surveying()
        survey = Survey(runner, self._recheck, self._longest_s, self._is_safe, self._follow_up.follow)
        menu = await survey.run(self._brief.features)
        self._follow_up.takes_greedy = menu.takes_greedy
        if menu.takes_greedy:
            asking = with_feature_values(scope.small, [GREEDY, *LOGPROBS.feature_values(scope)[-1:]])
            await runner.ready()
            with_logprobs = self._is_safe(Plan(((asking,),)))
            scope.canaries.extend(await runner.executor.learn_canaries(with_logprobs, self._safe_adapters(menu)))
        self._writer.on_survey(menu)
        for check in sorted(self._recheck.habitual):
            self._writer.on_idle_behaviour(check)
        return menu

    def _safe_adapters(self, menu: SupportedFeatures) -> list[str]:
        small = self._runner.scope.small
        feature_values = menu.feature_values.get(MODELS.name, [])[:_ADAPTERS_WITH_CANARIES]
        return [
            json.loads(feature_value.value)
            for feature_value in feature_values
            if self._is_safe(Plan(((with_feature_values(small, [feature_value]),),)))
        ]

    def _is_safe(self, plan: Plan) -> bool:
        return not any(breaks_rule(plan, avoid_rule, self._runner.scope) for avoid_rule in self._known_bugs.avoid_rules)

    async def _episode(self, composer: EpisodeGenerator) -> None:
        runner = self._runner
        await runner.ready(self._wants_fresh())
        plan = self._avoidance.avoid(composer.draw(), self._known_bugs.avoid_rules_for_episode(self._rng))
        if not plan or runner.latency.plan_s(plan) > max(runner.left_s / 2, 0):
            return
        self._writer.on_episode(plan)
        attempt = await runner.attempt(plan, Waiting.QUICK if self._known_bugs.may_hang(plan) else Waiting.USUAL)
        self._writer.on_episode_sent(composer.note(attempt, runner.executor.metrics), self._steered())
        await self._follow_up.follow(attempt)

    def _wants_fresh(self) -> bool:
        """A failure at the fifth hang-up leaves four for finding others, each time that the server starts."""
        executor = self._runner.executor
        age_s = executor.now() - self._runner.history.since_s
        if not self._avoidance.used_up or age_s < max(self._life_s, _REFRESH_TIMES * executor.restart_s):
            return False
        self._life_s = _REFRESH_GROWTH * age_s
        return True

    def _steered(self) -> list[str]:
        avoid_rules = [
            avoid_rule
            for bug in self._known_bugs.of("finding", "known")
            for avoid_rule in bug.stored_finding.avoid_rules
        ]
        names = set()
        for avoid_rule in avoid_rules:
            for condition in avoid_rule.conditions:
                names |= {feature for feature, _ in condition.variants}
                if (condition.prompt and not condition.variants) or avoid_rule.tokens:
                    names.add(LONG_PROMPT.name)
                if condition.answer and not condition.variants:
                    names.add(LONG_ANSWER.name)
            if all(map(matches_any_request, avoid_rule.conditions)) and not avoid_rule.tokens:
                names.add(BURST.name)
        return sorted(names & set(NAMES))
