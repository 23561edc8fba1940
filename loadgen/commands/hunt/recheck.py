"""Healthy models loop, say nothing and ignore a schema. This tells such a habit from what other requests cause.

An inquest sends a suspect's own bytes again, which a cache then answers, so it cannot see a fault in the cache.
A hunt can give the same request new words, and so compares like with like.
"""

import math
from collections import Counter, defaultdict

from loadgen.checks.history import unlikely_streak
from loadgen.commands.hunt.failures import Shot
from loadgen.commands.hunt.runner import PlanRunner
from loadgen.model.signature import ANSWER, FailureSignature
from loadgen.model.spec import FeatureValue, Plan, RequestSpec
from loadgen.protocols.faults import is_refusal
from loadgen.workload.features.fields import GREEDY
from loadgen.workload.features.table import CANARY, draft_of, features_of, kind_of, ways_of

_ALWAYS = 8  # wrong answers in a row, after which a kind of request is taken never to be right
_ALWAYS_WITH_NO_HABIT = 3
_AGAIN = _ALWAYS_WITH_NO_HABIT - 1
_SPOILT_RISK = 1e-6  # it is asked thousands of times in a night
_RARE_HABIT_TRIES = 12  # they show a habit of one answer in six, nine times in ten
_RARE_HABIT_S = 2.0
_CANARY_ANSWERS = 8  # that were fine when the canaries were learned
# Looking into one check's habits may take this long, and this share of the hunt.
_FREE_S = 3.0
_WASTED_SHARE = 0.03
# A streak may take this long, or this share of the hunt. If all answers are spoilt, a quicker request will show it.
_FREE_STREAK_S = 10.0
_STREAK_SHARE = 0.1
_FEWEST_IN_BULK = 4  # wrong answers to different prompts of one kind, in one episode
# The first comparison blames by luck this often, the second a quarter as often, and so on: the sum is bounded.
_RISK = 2e-4
_MOST_ROUNDS = 80
_ENOUGH_TO_ACQUIT = 10  # wrong answers on both sides together
_LEAST_EXCESS = 1.5  # times as many in company as alone
_BARREN_ROUNDS = 8
_GROSS_CANARIES = 3  # with no logprobs, one or two may have flipped a tie in their first word


class Habits:
    def __init__(self, runner: PlanRunner) -> None:
        self.habitual: set[str] = set()  # checks that a request has failed by itself
        self.served: set[RequestSpec] = set()  # in the survey
        self.refused: set[RequestSpec] = set()
        self._runner = runner
        self._blind: dict[str, list[set[str | FeatureValue]]] = defaultdict(list)  # by check, what it always fails with
        self._plain_answers = 0
        self._plain_flaws: Counter[str] = Counter()
        self._wasted_s: dict[str, float] = defaultdict(float)
        self._comparisons = 0
        self._takes_greedy = False

    async def note_alone(self, shot: Shot) -> None:
        """From the survey, where a request has one touch at most."""
        self.habitual.update(shot.flaws)
        if shot.is_answered:
            self.served.add(shot.spec)
        elif is_refusal(shot.record):
            self.refused.add(shot.spec)
        self._takes_greedy |= GREEDY in shot.spec.feature_values and shot.is_answered
        if shot.spec == self._runner.scope.small:
            self._plain_answers += 1
            self._plain_flaws.update(shot.flaws)
        for check in shot.flaws if shot.spec.feature_values else ():
            if not self._plain_flaws[check] and await self._streak(shot.spec, check, _AGAIN) == _AGAIN:
                self._blind[check].append({*shot.spec.feature_values})

    def suspects(self, check: str, shot: Shot) -> bool:
        """Whether it fails the check, and such a request does not always."""
        if check not in shot.flaws:
            return False
        marks = {*features_of(shot.spec, self._runner.scope), *shot.spec.feature_values}
        return not any(blinding <= marks for blinding in self._blind[check])

    def likeliest(self, check: str, shots: list[Shot]) -> Shot | None:
        """A suspect of the kind that went wrong most often."""
        suspects = [shot for shot in shots if self.suspects(check, shot)]
        kinds = Counter(kind_of(shot.spec) for shot in suspects)
        return max(suspects, key=lambda shot: kinds[kind_of(shot.spec)], default=None)

    def is_bulk(self, check: str, suspect: Shot, shots: list[Shot]) -> bool:
        alike = [shot for shot in shots if kind_of(shot.spec) == kind_of(suspect.spec)]
        wrong = {shot.heard.request.body for shot in alike if check in shot.flaws}
        return len(wrong) >= max(_FEWEST_IN_BULK, len(alike) / 2)

    def has_time_for(self, check: str) -> bool:
        return self._wasted_s[check] < _FREE_S + _WASTED_SHARE * self._runner.grounds.now()

    def waste(self, check: str, seconds: float) -> None:
        self._wasted_s[check] += seconds

    async def triage(self, check: str, suspect: Shot) -> FailureSignature | None:
        """What to look for, or None where the request by itself explains it."""
        kind = kind_of(suspect.spec)
        was_habitual = check in self.habitual
        began_s = self._runner.grounds.now()
        if wrong := await self._streak(kind, check, 1):
            streak_s = _ALWAYS * (self._runner.grounds.now() - began_s)
            if streak_s > max(_FREE_STREAK_S, _STREAK_SHARE * self._runner.end_s):
                return None
            wrong += await self._streak(kind, check, _ALWAYS - 1)
        if wrong == _ALWAYS:
            if spoilt := await self._spoilt(check, kind, was_habitual):
                return spoilt
            self._blind[check].append({*features_of(kind, self._runner.scope)})
        if wrong:
            self.habitual.add(check)
        if wrong == _ALWAYS or not await self.is_fine_alone(check, suspect):
            return None
        is_settled = self._can_resend(check, kind) and GREEDY in kind.feature_values
        if not is_settled and (wrong or self._is_left_to_greedy(check, kind) or await self._is_rare_habit(check, kind)):
            return None
        return FailureSignature(family=ANSWER, words=check)

    def _is_left_to_greedy(self, check: str, kind: RequestSpec) -> bool:
        """Sampling gives any habit now and then. A true fault will show when this kind comes with a temperature."""
        is_default = (GREEDY.feature, GREEDY.way) not in ways_of(kind)
        return is_default and self._takes_greedy and check in self.habitual

    async def _is_rare_habit(self, check: str, kind: RequestSpec) -> bool:
        """One good answer does not rule a habit out, and shrinking one would take far longer than asking again."""
        until_s = self._runner.grounds.now() + _RARE_HABIT_S
        for _ in range(_RARE_HABIT_TRIES):
            if await self._streak(kind, check, 1):
                self.habitual.add(check)
                return True
            if self._runner.grounds.now() > until_s:
                break
        return False

    async def is_fine_alone(self, check: str, shot: Shot) -> bool:
        """Asked only where there is a habit, and no cache to be suspected: it would answer the same bytes."""
        if not self._can_resend(check, shot.spec):
            return True
        again = await self._runner.again(shot)
        return bool(again and check not in again.flaws)

    async def spoilt_sentinel(self, symptom: FailureSignature) -> Shot | None:
        """Its last answer, if they are now always wrong."""
        assert symptom.sentinel
        for _ in range(_ALWAYS if symptom.words in self.habitual else _ALWAYS_WITH_NO_HABIT):
            shot = await self._answer(symptom.sentinel)
            if not shot or symptom.words not in shot.flaws:
                return None
        self._runner.grounds.spoil()
        return shot

    async def is_caused(self, check: str, plan: Plan, victim: RequestSpec, until_s: float) -> bool:
        """A sign test. With no fault, an answer is as likely to be wrong only alone as only in company."""
        self._comparisons += 1
        risk = _RISK / self._comparisons**2
        in_company: list[Shot] = []
        alone = 0
        for rounds in range(1, _MOST_ROUNDS + 1):
            for shot in await self._victims(plan, victim):
                twin = await self._twin(check, shot)
                if twin and check in shot.flaws and check not in twin.flaws:
                    in_company.append(shot)
                alone += bool(twin and check in twin.flaws and check not in shot.flaws)
                if _luck(len(in_company), alone) <= risk:
                    return self._is_beyond_ties(in_company)
            acquitted = len(in_company) + alone >= _ENOUGH_TO_ACQUIT and len(in_company) < _LEAST_EXCESS * alone
            if acquitted or rounds >= _BARREN_ROUNDS * (1 + len(in_company)) or self._runner.grounds.now() > until_s:
                break
        return False

    async def _victims(self, plan: Plan, victim: RequestSpec) -> list[Shot]:
        shots = [shot for _ in range(plan.times) for shot in (await self._runner.attempt(plan, probed=False)).shots]
        return [shot for shot in shots if kind_of(shot.spec) == victim and shot.is_answered]

    async def _twin(self, check: str, shot: Shot) -> Shot | None:
        """The same bytes tell more, since a habit follows the prompt. New ones are as fair."""
        if self._can_resend(check, shot.spec):
            return await self._runner.again(shot)
        return await self._answer(shot.spec)

    def _can_resend(self, check: str, spec: RequestSpec) -> bool:
        return check in self.habitual and draft_of(spec, self._runner.scope).shared is None

    def _is_beyond_ties(self, wrong: list[Shot]) -> bool:
        """A canary is the same each time, so its one tie may flip in every batch."""
        bodies = {shot.heard.request.body for shot in wrong}
        drifted = [canary for canary in self._runner.scope.canaries if canary.request.body in bodies]
        if not drifted or len(drifted) >= _GROSS_CANARIES:
            return True
        return all(canary.idle.is_exact for canary in drifted) and all("drift" in shot.flaws for shot in wrong)

    async def _answer(self, spec: RequestSpec) -> Shot | None:
        return next((shot for shot in (await self._runner.alone(spec)).shots if shot.is_answered), None)

    async def _streak(self, spec: RequestSpec, check: str, most: int) -> int:
        for wrong in range(most):
            shot = await self._answer(spec)
            if not shot or check not in shot.flaws:
                return wrong
        return most

    async def _spoilt(self, check: str, kind: RequestSpec, was_habitual: bool) -> FailureSignature | None:
        """It is always wrong now. That is a fault if it was not always so."""
        runner = self._runner
        if check == "drift" and any(feature_value.feature == CANARY.name for feature_value in kind.feature_values):
            sentinel = kind
            needed = unlikely_streak(0, _CANARY_ANSWERS, _SPOILT_RISK)
        else:
            sentinel = runner.scope.small
            wrong = self._plain_flaws[check]
            needed = unlikely_streak(wrong, self._plain_answers - wrong, _SPOILT_RISK)
        if not (needed and await self._streak(sentinel, check, needed) == needed):
            # Only a fresh server can say what this kind used to get. That is worth one restart for each check.
            if was_habitual or not runner.grounds.can_restart:
                return None
            sentinel = kind
            await runner.ready(fresh=True)
            if any([await self._streak(kind, check, 1) for _ in range(_ALWAYS)]):
                return None
        else:
            runner.grounds.spoil()
        return FailureSignature(family=ANSWER, words=check, lasting=True, sentinel=sentinel)


def _luck(heads: int, tails: int) -> float:
    """How often a fair coin gives at least so many heads."""
    tosses = heads + tails
    return sum(math.comb(tosses, count) for count in range(heads, tosses + 1)) / (1 << tosses)
