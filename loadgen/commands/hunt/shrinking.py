"""Make a plan as small as it can be. A trial that fails may cost a restart and one that passes does not.

So where `shrink` cuts down from a failing case, this guesses upwards from the smallest.
"""

import dataclasses
import math
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations, product
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.commands.hunt import edits
from loadgen.commands.hunt.edits import (
    Edit,
    by_other_ways,
    by_way,
    edited,
    guesses,
    kinds_in,
    prompt_tokens,
    requests_to_match,
    tidy,
)
from loadgen.commands.hunt.failures import Observation, SpecResult
from loadgen.commands.hunt.recheck import HuntRecheck
from loadgen.commands.hunt.runner import LONGEST_HISTORY, MOST_TOKENS, Attempt, PlanRunner, Waiting
from loadgen.model.executor import ServerCheck
from loadgen.model.signature import ANSWER, FailureSignature
from loadgen.model.spec import Plan, RequestSpec
from loadgen.workload.features.lengths import CLEAR_OF_EDGE
from loadgen.workload.features.table import Variant, draft_of, kind_of, variants_of

# Does this plan still show the failure? One that is rare, or that needs history, is sent over and over.


_MARGIN = 2.5  # times the requests that it took to show
_SLOWER = 5  # a narrower plan may take this many times as long over them, and a second
_SUSPECTS_TRIED = 3  # of one attempt, alone


class OutOfTime(Exception):
    """No one failure may take the whole night."""


@dataclass(frozen=True)
class Proof:
    """A time when the failure showed."""

    plan: Plan  # with the times that it had been sent
    results: list[SpecResult]
    witness: SpecResult | None  # None where only the probe showed it
    server_check: ServerCheck | None
    seconds: float
    silent_s: float  # the longest that a healthy server might keep these requests waiting
    fresh: bool = False  # the server had had nothing else

    @classmethod
    def of(cls, attempt: Attempt, shown: Observation) -> "Proof":
        return cls(attempt.plan, attempt.results, shown.result, attempt.server_check, attempt.seconds, attempt.silent_s)

    @property
    def once(self) -> Plan:
        return replace(self.plan, times=1)


class Effort(NamedTuple):
    """How long a plan is sent over before it is taken to pass."""

    requests: int = 0
    seconds: float = math.inf

    @classmethod
    def like(cls, proof: Proof) -> "Effort":
        return cls(math.ceil(_MARGIN * proof.plan.size), 1 + _SLOWER * proof.seconds)

    def at_least(self, other: "Effort") -> "Effort":
        seconds = max(effort.seconds for effort in (self, other) if effort.requests)
        return Effort(max(self.requests, other.requests), seconds)


class Oracle:
    def __init__(
        self,
        runner: PlanRunner,
        habits: HuntRecheck,
        symptom: FailureSignature,
        until_s: float,
        on_other: Callable[[Attempt], None],
    ) -> None:
        self.symptom = symptom
        self.until_s = until_s
        self.effort = Effort()
        self.fresh = False  # every plan gets a restarted server, since earlier ones would do part of its work
        self.others: list[FailureSignature] = []  # that the last attempt showed instead
        self.failure_s = 0.0  # what the last failure cost beyond its own trial, the restart aside
        self._runner = runner
        self._recheck = habits
        self._on_other = on_other
        self._is_worded = False  # its words came again, so a crash without them is another
        self._known: dict[Hashable, Proof | None] = {}

    def change(self, effort: Effort) -> None:
        """What passed with less effort may not pass now."""
        self.effort = effort
        self._known.clear()

    async def shows(self, plan: Plan) -> Proof | None:
        key = self._key(plan)
        if key not in self._known:
            self._known[key] = await self.attempt(plan, self.effort)
        proof = self._known[key]
        return proof and dataclasses.replace(proof, plan=replace(plan, times=proof.plan.times))

    async def attempt(self, plan: Plan, effort: Effort, fresh: bool = False) -> Proof | None:
        proof = await self._persist(plan, effort, fresh or self.fresh)
        if not proof and any(other.lasting for other in self.others):  # another bug got there first, perhaps by wear
            proof = await self._persist(plan, effort, fresh=False)
        return proof

    async def _persist(self, plan: Plan, effort: Effort, fresh: bool) -> Proof | None:
        runner = self._runner
        if runner.executor.now() > self.until_s:
            raise OutOfTime
        tokens = prompt_tokens(plan.specs, runner.scope)
        most = max(1, min(math.ceil(effort.requests / plan.size), LONGEST_HISTORY // plan.size, MOST_TOKENS // tokens))
        results: list[SpecResult] = []
        seconds = 0.0
        await runner.ready(fresh)
        unworn = not runner.history.requests and runner.executor.can_restart
        for times in range(1, most + 1):
            if runner.executor.now() > self.until_s:
                raise OutOfTime
            began_s = runner.executor.now()
            last = times == most or seconds > effort.seconds
            attempt = await runner.attempt(plan, Waiting.QUICK, probed=last)
            results += _after_all(attempt.results) if results else attempt.results
            seconds += min(attempt.seconds, _SLOWER * runner.latency.plan_s(plan))  # a wait for a hang is no work
            if shown := await self._sought_in(attempt):
                self.failure_s = max(0.0, runner.executor.now() - began_s - runner.latency.plan_s(plan))
                if shown.result and self.symptom.sentinel:  # the script must send it too
                    results += _after_all([shown.result])
                server_check = (
                    attempt.server_check if shown.symptom.lasting == self.symptom.lasting else None
                )  # another's doing
                return Proof(
                    replace(plan, times=times), results, shown.result, server_check, seconds, attempt.silent_s, unworn
                )
            self.others = [shown.symptom for shown in attempt.failures]
            self._on_other(attempt)
            if last or any(other.lasting for other in self.others):
                break
        return None

    async def _sought_in(self, attempt: Attempt) -> Observation | None:
        symptom = self.symptom
        if symptom.family == "hang":
            return self._hang_in(attempt)
        if symptom.family != ANSWER:
            alike = (shown for shown in attempt.failures if shown.symptom.matches(symptom))
            found = next((shown for shown in alike if shown.symptom.words or not self._is_worded), None)
            self._is_worded |= bool(found and symptom.is_specific and found.symptom.words)
            return found
        if any(shown.symptom.lasting for shown in attempt.failures):
            return None
        if symptom.sentinel:
            spoilt = await self._recheck.spoilt_sentinel(symptom)
            return spoilt and Observation(symptom, spoilt)
        check = symptom.words
        suspects = [result for result in attempt.results if self._recheck.suspects(check, result)]
        for result in suspects[::-1][:_SUSPECTS_TRIED]:
            if await self._recheck.is_fine_alone(check, result):
                return Observation(symptom, result)
        return None

    def _hang_in(self, attempt: Attempt) -> Observation | None:
        """Giving up on a stuck request is a hang-up, which may set off another bug. So a hang that lasts may not."""
        hang = next((shown for shown in attempt.failures if shown.symptom.family == "hang"), None)
        if hang and not hang.symptom.lasting:
            self.symptom = hang.symptom
        return hang if hang and (hang.result or self.symptom.lasting) else None

    def _key(self, plan: Plan) -> Hashable:
        """A feature may set a length, and then the recipe's own makes no difference."""
        scope = self._runner.scope
        return tuple(
            tuple(
                replace(spec, prompt=draft_of(spec, scope).prompt, answer=draft_of(spec, scope).answer) for spec in wave
            )
            for wave in plan.waves
        )


def _after_all(results: list[SpecResult]) -> list[SpecResult]:
    """As a later wave."""
    first, *rest = results
    return [first._replace(request=replace(first.request, waits=True)), *rest]


# Make a plan as small as it can be. A trial that fails may cost a restart and one that passes does not.
#
# So where `shrink` cuts down from a failing case, this guesses upwards from the smallest.


PRECISION = 1.1  # a length is found to within this factor
_GUESSING = 3  # times what a failure costs, may go into guesses that pass
_WEAR_TIMES = 3  # what the plan that failed had, since the server may have been worn before it
_FREE_GUESSES = 2
_LEAST_STEP = 0.1  # of the way from what passes to what fails
_OFF_ANY_EDGE = 7  # tokens
_FEW_KINDS = 6  # more are not tuned one by one
_LONGEST_SEQUENCE = 40  # requests that are tried one at a time


class Reducer:
    """Always holds the smallest plan that has shown the failure."""

    def __init__(self, runner: PlanRunner, oracle: Oracle, proof: Proof, is_safe: Callable[[Plan], bool]) -> None:
        """`is_safe`: the plan keeps clear of known failures, which could pass for this one or get in its way."""
        self.proof = proof
        self.waves_needed = proof.once  # what other waves held was never tried beside the failure
        self.kept: set[Variant] = set()  # whether it needs them or not
        self.longest_prompt: int | None = None  # where only a band of lengths shows it
        self._runner = runner
        self._oracle = oracle
        self._is_safe = is_safe
        self._small = runner.scope.small

    @property
    def best(self) -> Plan:
        return self.proof.once

    async def reduce(self) -> None:
        await self._wear_alone()
        if self._is_worn:  # fewer or shorter requests would only be sent more often, and every trial is long
            return
        await self._fewer_waves()
        self.waves_needed = self.best
        await self._guess(self._shapes())
        await self._two_of_the_longest()
        await self._guess(self._simplest())
        await self.offer(edits.together(self.best))
        await self._simplify(None)
        await self._fewer_requests()
        for _ in range(2):  # kinds that become alike can lose more
            await self._each_kind(self._simplify)
            await self._fewer_requests()
        await self._tell_apart()
        if 1 < self.best.size <= _LONGEST_SEQUENCE:
            await self.offer(edits.in_sequence(self.best))
        await self._each_kind(self._trade_for_length)
        await self._each_kind(self._shortest_prompt)
        await self._each_kind(self._shortest_answer)
        await self._find_band()

    async def offer(self, plan: Plan) -> bool:
        if plan == self.best:
            return True
        if not (proof := await self.shows(plan)):
            return False
        self.proof = proof
        if self._oracle.effort.requests:
            self._oracle.effort = max(self._oracle.effort, Effort.like(proof))
        return True

    async def shows(self, plan: Plan) -> Proof | None:
        return await self._oracle.shows(plan) if plan.waves and self._is_safe(plan) else None

    @property
    def _is_worn(self) -> bool:
        """It comes of one of the guesses at wear, sent over and over."""
        repeated = self._oracle.symptom.lasting and self.proof.plan.times > 1
        scope = self._runner.scope
        return bool(repeated and self.best in (*guesses(self.best, scope), *by_other_ways(self.best, scope)))

    @property
    def _failure_s(self) -> float:
        """What a failing trial costs beyond a passing one."""
        return self._oracle.failure_s + (self._runner.executor.restart_s if self._oracle.symptom.lasting else 0.0)

    async def _guess(self, plans: Iterable[Plan]) -> None:
        """Take the first that fails, if that comes before the guesses have cost more than they could save."""
        until_s = self._runner.executor.now() + _GUESSING * self._failure_s
        for place, plan in enumerate(plans):
            if (place >= _FREE_GUESSES and self._runner.executor.now() > until_s) or await self.offer(plan):
                return

    async def _wear_alone(self) -> None:
        """Trials that pass would add up to such a failure, and the last would take the blame. So it is tried first."""
        oracle = self._oracle
        sent = self.proof.plan
        scope = self._runner.scope
        if self.best.size == 1 or self._is_worn:
            return
        for plan in filter(self._is_safe, self._wear_guesses()):
            requests = _WEAR_TIMES * requests_to_match(plan, sent, scope)
            seconds = _GUESSING * self._failure_s + (oracle.effort.seconds if sent.times > 1 else 0)
            if proof := await oracle.attempt(plan, Effort(requests, seconds)):
                self.proof = proof
                return oracle.change(Effort.like(proof) if proof.plan.times > 1 else oracle.effort)

    def _wear_guesses(self) -> Iterator[Plan]:
        sent = self.proof.plan
        scope = self._runner.scope
        symptom = self._oracle.symptom
        if symptom.lasting and sent.times == 1:
            yield from by_way(sent, scope)
        elif symptom.lasting:
            yield from guesses(sent, scope)
            yield from by_other_ways(sent, scope)
        elif symptom.family != ANSWER and sent.times > 1:  # it may strike any request, by chance
            yield next(guesses(sent, scope))

    async def _two_of_the_longest(self) -> None:
        """Where one long prompt and a crowd fill a cache, no member of the crowd can be taken away by itself."""
        longest = max(kinds_in(self.best), key=lambda kind: kind.prompt)
        if self.best.size > 2 and longest.prompt >= self._runner.scope.long_prompt:
            await self.offer(tidy([[longest, longest]]))

    def _shapes(self) -> Iterator[Plan]:
        """Nearly every public report needs one request or two."""
        kinds = sorted(kinds_in(self.best), key=lambda kind: self._runner.latency.wave_s((kind,)))
        if witness := self.proof.witness:
            kinds.sort(key=lambda kind: kind != kind_of(witness.spec))
        if self._oracle.symptom.family != ANSWER or self._oracle.symptom.lasting:  # or it is known to be fine alone
            yield from (tidy([[kind]]) for kind in kinds)
        if self.best.size > 2:
            yield from (tidy([[first, second]]) for second, first in product(kinds, kinds))

    def _simplest(self) -> Iterator[Plan]:
        variants = [variant for variant in edits.variants_in(self.best) if variant not in self.kept]
        burst = edits.together(self.best)
        short = edited(edited(burst, edits.prompt_up_to(self._small.prompt)), self._answer_up_to(self._small.answer))
        for size in range(min(2, len(variants)) + 1):
            for plan, chosen in product((short, burst), combinations(variants, size)):
                yield edited(plan, edits.with_only({*chosen, *self.kept}))

    async def _fewer_waves(self) -> None:
        """The end of a history first, since the last wave is most often all that matters."""
        length = 1
        while length < len(self.best.waves) and not await self.offer(Plan(self.best.waves[-length:])):
            length *= 2
        chunk = len(self.best.waves) // 2
        while chunk:
            start = 0
            while start < len(self.best.waves):
                waves = self.best.waves
                if not await self.offer(Plan(waves[:start] + waves[start + chunk :])):
                    start += chunk
            chunk //= 2

    async def _each_kind(self, simplify: Callable[[RequestSpec], Awaitable[None]]) -> None:
        for kind in list(kinds_in(self.best))[:_FEW_KINDS]:
            if kind in kinds_in(self.best):
                await simplify(kind)

    async def _simplify(self, kind: RequestSpec | None) -> None:
        """Of one kind, or of all."""
        if await self.offer(edited(self.best, self._bare, kind)):
            return
        for step in self._steps(kind):
            if await self.offer(edited(self.best, step, kind)) and kind:
                kind = step(kind)

    async def _tell_apart(self) -> None:
        """Of two that are alike, each may need only a part of what both have."""
        for kind, count in kinds_in(self.best).items():
            if count == 2:
                for place, step in product((0, 1), self._steps(kind)):
                    if step(kind) != kind and await self.offer(edits.edited_once(self.best, step, kind, place)):
                        return await self._each_kind(self._simplify)

    async def _trade_for_length(self, kind: RequestSpec) -> None:
        scope = self._runner.scope
        on_edges = [edited(self.best, edits.into(each), kind) for each in edits.as_edges(kind, scope)]
        for plan in (*(edited(self.best, edits.into(each), kind) for each in edits.as_lengths(kind, scope)), *on_edges):
            if await self.offer(plan):
                return
        # A known failure at an edge fails whatever this one is. They are the same if only this very length shows it.
        if known := next((plan for plan in on_edges if not self._is_safe(plan)), None):
            shifted = replace(kind, prompt=kind.prompt + _OFF_ANY_EDGE)
            if not await self.shows(edited(self.best, edits.into(shifted), kind)):
                self.proof = await self._oracle.shows(known) or self.proof

    def _steps(self, kind: RequestSpec | None) -> list[Edit]:
        variants = sorted(variants_of(kind)) if kind else edits.variants_in(self.best)
        shorter = [self._answer_up_to(self._small.answer), edits.prompt_up_to(self._small.prompt)]
        return [*shorter, *(edits.without(variant) for variant in variants if variant not in self.kept), *shorter]

    def _bare(self, spec: RequestSpec) -> RequestSpec:
        return replace(self._small, feature_values=edits.with_only(self.kept)(spec).feature_values, at=spec.at)

    async def _fewer_requests(self) -> None:
        if self._oracle.effort.requests:  # then it is sent over anyway, and each try that passes is long
            for count in (1, 2):
                if await self.offer(tidy([[kind for kind in kinds_in(self.best) for _ in range(count)]])):
                    break
        else:
            await self._one_of_each_in_a_crowd()
        await self._each_kind(self._fewest)

    async def _one_of_each_in_a_crowd(self) -> None:
        kinds = kinds_in(self.best)
        telling = [kind for kind in kinds if kind != self._bare(kind)]
        if len(self.best.waves) == 1 and any(kinds[kind] > 1 for kind in telling) and len(telling) <= _FEW_KINDS:
            crowd = [self._bare(kind_of(next(self.best.specs)))] * (self.best.size - len(telling))
            await self.offer(tidy([crowd + telling]))

    async def _fewest(self, kind: RequestSpec) -> None:
        plan = self.best
        count = kinds_in(plan)[kind]

        async def shows(fewer: int) -> bool:
            last = edits.with_count(plan, kind, fewer)
            return await self.offer(last) or await self.offer(edits.with_first(plan, kind, fewer))

        if await shows(0) or count == 1 or await shows(1):
            return
        low = 1
        while count - low > 1 and not self._oracle.effort.requests:
            middle = low + max(1, int(self._step * (count - low)))
            if await shows(middle):
                count = middle
            else:
                low = middle

    async def _shortest_prompt(self, kind: RequestSpec) -> None:
        await self._shortest(kind, edits.prompt_up_to, self._small.prompt, kind.prompt)

    async def _shortest_answer(self, kind: RequestSpec) -> None:
        await self._shortest(kind, self._answer_up_to, self._small.answer, kind.answer)

    async def _shortest(self, kind: RequestSpec, up_to: Callable[[int], Edit], low: float, high: float) -> None:
        plan = self.best
        while high > max(low + 2, low * PRECISION):
            middle = max(low * PRECISION, low * (high / low) ** self._step)
            if await self.offer(edited(plan, up_to(int(middle)), kind)):
                high = middle
            else:
                low = middle

    async def _find_band(self) -> None:
        """A failure at one range of lengths must not bar all the longer ones."""
        scope = self._runner.scope
        long = [kind for kind in kinds_in(self.best) if kind.prompt >= scope.long_prompt]
        if self.best.size > 1 or not long:
            return
        failing = float(long[0].prompt)
        passing = CLEAR_OF_EDGE * scope.window - long[0].answer
        middle = passing
        while passing > failing * PRECISION:
            if await self.shows(edited(self.best, edits.into(replace(long[0], prompt=int(middle))))):
                failing = middle
            else:
                passing = middle
                self.longest_prompt = int(passing)
            middle = passing * (failing / passing) ** max(self._step, math.log(PRECISION, max(2, passing / failing)))

    def _answer_up_to(self, tokens: int) -> Edit:
        return edits.answer_up_to(tokens, self._small.answer)

    @property
    def _step(self) -> float:
        """Halfway where both outcomes cost the same, and nearer to what passes where failing is dear."""
        trial_s = self._runner.latency.plan_s(self.proof.plan)
        return max(_LEAST_STEP, math.sqrt(trial_s / (trial_s + self._failure_s)) / 2)
