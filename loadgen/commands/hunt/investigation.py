"""From a sighting to the smallest plan that shows it: confirm, shrink, and count how often it shows."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean

from msgspec.structs import replace

from loadgen.commands.hunt import edits
from loadgen.commands.hunt.avoidance import matches_any_request
from loadgen.commands.hunt.edits import guesses, kinds_in, leaves_state_after, requests_to_match, tidy
from loadgen.commands.hunt.recheck import HuntRecheck
from loadgen.commands.hunt.runner import PlanRunner
from loadgen.commands.hunt.shrinking import PRECISION, Effort, Oracle, OutOfTime, Proof, Reducer
from loadgen.error_text import common_start
from loadgen.model.hunt import StoredFinding
from loadgen.model.signature import ANSWER, FailureSignature
from loadgen.model.spec import AvoidRule, Condition, Plan, RequestSpec, Wave
from loadgen.protocols.faults import is_refusal
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.fields import GREEDY
from loadgen.workload.features.table import draft_of, kind_of, variants_of, with_feature_values

# From the smallest plan that shows a failure, to what later episodes must keep clear of.


_WIDER = 1.5  # times the requests, for the same tokens
_SAFE_TOKENS = 0.8  # of those that failed. Each length is known only roughly.
_MOST_NEEDS = 6  # with more, it was hardly shrunk, and no episode would ever match
_RARE = 12  # tries. Requests that fail so seldom, whatever they hold, say nothing of what to avoid.


async def is_token_budget(reducer: Reducer, scope: Scope, max_concurrency: int) -> bool:
    """It is, if the same tokens spread evenly over more requests fail too."""
    plan = reducer.best
    kinds = kinds_in(plan)
    lengthy = sum(
        count
        for kind, count in kinds.items()
        if not matches_any_request(_need(replace(kind, feature_values=()), scope, True))
    )
    if len(plan.waves) > 1 or lengthy < 2 or plan.size >= max_concurrency:
        return False
    count = min(max_concurrency, max(plan.size + 1, int(_WIDER * plan.size)))
    drafts = [draft_of(spec, scope) for spec in plan.specs]
    even = replace(
        max(kinds, key=lambda kind: kind.prompt + kind.answer),
        prompt=round(PRECISION * sum(draft.prompt for draft in drafts) / count),
        answer=max(scope.small.answer, round(PRECISION * sum(draft.answer for draft in drafts) / count)),
    )
    return bool(await reducer.shows(tidy([[even] * count])))


def avoid_rule_of(
    plan: Plan, reducer: Reducer, scope: Scope, minimal: bool, tries: int, budget: bool
) -> AvoidRule | None:
    """None where nothing tells its requests from any others."""
    counts: Counter[Condition] = Counter()
    for kind, count in kinds_in(plan).items():
        condition = _need(kind, scope, minimal)
        if plan.times > 1 and leaves_state_after(kind):  # shorter ones add up too
            condition = Condition(variants=condition.variants)
        variants = tuple(variant for variant in condition.variants if variant not in reducer.kept)
        counts[replace(condition, variants=variants, longest_prompt=reducer.longest_prompt)] += count * plan.times
    needs = [replace(condition, count=count) for condition, count in counts.items()]
    telling = tuple(condition for condition in needs if not matches_any_request(condition))
    if len(telling) > _MOST_NEEDS:
        return None
    if len(plan.waves) > 1 or plan.times > 1:
        return AvoidRule(conditions=telling, together=False) if telling else None
    if budget:
        tokens = sum(draft_of(spec, scope).tokens for spec in plan.specs)
        shared = set.intersection(*(set(condition.variants) for condition in telling))
        return AvoidRule(
            conditions=(Condition(count=2, variants=tuple(sorted(shared))),), tokens=int(_SAFE_TOKENS * tokens)
        )
    return AvoidRule(conditions=tuple(needs)) if telling or (plan.size > 1 and tries < _RARE) else None


def _need(kind: RequestSpec, scope: Scope, minimal: bool) -> Condition:
    """Where shrinking was cut short, an ordinary length is most likely only left over."""
    small = scope.small
    least_prompt = small.prompt + 1 if minimal else scope.long_prompt
    least_answer = small.answer + 1 if minimal else scope.long_answer
    return Condition(
        variants=tuple(sorted(variants_of(kind))),
        prompt=max(least_prompt, int(kind.prompt / PRECISION)) if kind.prompt >= least_prompt else 0,
        answer=max(least_answer, int(kind.answer / PRECISION)) if kind.answer >= least_answer else 0,
    )


# From a sighting to the smallest plan that shows it: confirm, shrink, and count how often it shows.


_FIRST_TRIES = 10  # a failure that shows one time in three is missed twice in a hundred
_WEAR_TIMES = 2  # the requests that the server had had
_REPEATING_SHARE = 0.3  # of the time that is left, for sending one plan over and over
_GUESSING_SHARE = 0.2  # the same, where other plans are still to be tried
_COUNTS = 5  # attempts of the smallest plan
_COUNTS_WITH_RESTARTS = 3
_COUNTING_S = 2.0  # a plan that has not yet missed is not counted for longer
_ALIKE = 0.7  # counts this near each other come from history, not from luck
_MOST_TRIES = 20  # a rarer failure is written down as so many copies
_TRIES_MARGIN = 3
_CROWD = 4  # from this many requests on, a few more make as many more wrong answers to compare
_MORE_VICTIMS = 12
_PADDING = 4  # times the answers' length, so that a script's rougher timing overlaps too


@dataclass(frozen=True)
class Candidate:
    symptom: FailureSignature
    proof: Proof
    history: tuple[Wave, ...] = ()  # since the server started, with its own waves
    wear: int = 0  # requests
    beside: tuple[FailureSignature, ...] = ()  # all that showed with it

    @property
    def is_doubtful(self) -> bool:
        """True if a healthy model could have given such an answer."""
        return self.symptom.family == ANSWER and not self.symptom.lasting


@dataclass
class ConfirmedFailure:
    """Kept up to date, so that an investigation that is cut short still has something true to hand over."""

    stored_finding: StoredFinding
    proof: Proof
    original: Plan
    counts: list[int] = field(default_factory=list)  # how often the plan had to be sent, each time that it showed
    misses: int = 0

    @property
    def reproduced(self) -> int:
        return max(1, len(self.counts))

    @property
    def attempts(self) -> int:
        return self.misses + max(1, sum(math.ceil(count / self.stored_finding.plan.times) for count in self.counts))


class Investigation:
    def __init__(
        self,
        runner: PlanRunner,
        habits: HuntRecheck,
        oracle: Oracle,
        lead: Candidate,
        is_safe: Callable[[Plan], bool],
        max_concurrency: int,
    ) -> None:
        self.case: ConfirmedFailure | None = None  # once it is confirmed
        self._runner = runner
        self._recheck = habits
        self._oracle = oracle
        self._lead = lead
        self._is_safe = is_safe
        self._max_concurrency = max_concurrency
        self._reducer: Reducer | None = None

    @property
    def is_refusal(self) -> bool:
        case = self.case
        witness = case and case.proof.witness
        alone = bool(case and case.stored_finding.plan.size == 1 and not case.stored_finding.symptom.lasting)
        return alone and bool(
            case and witness and is_refusal(witness.record) and not self._was_served(case.stored_finding.plan)
        )

    @property
    def _doubtful(self) -> bool:
        return self._lead.is_doubtful

    @property
    def _is_noisy(self) -> bool:
        """And it has, so a plan may seem to fail by luck."""
        return self._doubtful and self._lead.symptom.words in self._recheck.habitual

    async def run(self) -> None:
        """Whatever ends it, `case` is the best that it has."""
        try:
            if proof := await self._confirm():
                await self._shrink(proof)
        except OutOfTime:
            pass
        finally:
            if self._reducer and not (self.case and self.case.stored_finding.minimal):
                self._conclude(self._reducer, [], minimal=False, budget=False)

    async def resume(self, stored_finding: StoredFinding) -> None:
        """A plan that is minimal already only has to show once more, for its script to be written from."""
        if not stored_finding.minimal:
            return await self.run()
        if stored_finding.tries * stored_finding.plan.times > 1:
            self._oracle.change(Effort(_TRIES_MARGIN * stored_finding.tries * stored_finding.plan.size))
        with suppress(OutOfTime):
            if proof := await self._oracle.attempt(self._lead.proof.once, self._oracle.effort, fresh=True):
                self.case = ConfirmedFailure(stored_finding, proof, stored_finding.plan, [proof.plan.times])
                self._hold(proof, stored_finding.plan.times)

    async def is_true(self, until_s: float) -> bool:
        """A wrong answer must be shown to come from the other requests."""
        assert self.case
        plan = self.case.stored_finding.plan
        witness = self.case.proof.witness
        if not (self._doubtful and witness):
            return True
        victim = kind_of(witness.spec)
        if plan.size == 1:
            self._recheck.habitual.add(self._lead.symptom.words)
            return False
        if len(plan.waves) == 1 and plan.width >= _CROWD:
            more = (victim,) * min(_MORE_VICTIMS, self._max_concurrency - plan.width)
            crowds = (replace(plan, waves=(plan.waves[0] + more[:count],)) for count in range(len(more), -1, -1))
            plan = next(filter(self._is_safe, crowds), plan)
        return await self._recheck.is_caused(self._lead.symptom.words, plan, victim, until_s)

    async def dress(self, takes_greedy: bool) -> None:
        """For the script: greedy where it reads answers, and with prompts that are short to write down."""
        case = self.case
        assert case
        scope = self._runner.scope
        plan = replace(case.stored_finding.plan, times=1)
        reads_answers = case.stored_finding.symptom.family == ANSWER
        if case.stored_finding.symptom.words == "usage":  # filler would change the very counts that its script checks
            return
        if reads_answers and takes_greedy and not case.stored_finding.symptom.lasting:
            plan = await self._wear(edits.edited(plan, lambda spec: with_feature_values(spec, [GREEDY]))) or plan
        # A model may well loop on one word repeated, so a short prompt stays as it is where answers are read.
        longest = max(spec.prompt for spec in plan.specs)
        wordy = longest >= scope.long_prompt if reads_answers else longest > scope.small.prompt
        if wordy or (case.stored_finding.plan.size >= _CROWD and not reads_answers):
            await self._wear(edits.edited(plan, lambda spec: replace(spec, plain=True)))

    async def try_harder(self) -> bool:
        """After its script has missed. False if there is nothing new for another."""
        case = self.case
        assert case
        plan = replace(case.stored_finding.plan, times=1)
        if await self._oracle.attempt(plan, self._oracle.effort, fresh=True):
            return bool(await self._wear(edits.edited(plan, self._padded)))
        if self._oracle.fresh or not self._runner.executor.can_restart:
            return False
        self._oracle.fresh = True  # earlier trials had done part of the work
        self._oracle.change(Effort())
        await self.run()
        return self.case is not case

    def _padded(self, spec: RequestSpec) -> RequestSpec:
        return replace(spec, answer=max(spec.answer, _PADDING * self._runner.scope.small.answer))

    async def _wear(self, plan: Plan) -> Plan | None:
        """Take it as the case's plan, if it shows the failure too."""
        case = self.case
        assert case
        if plan == replace(case.stored_finding.plan, times=1):
            return plan
        fresh = (
            case.stored_finding.plan.times > 1
        )  # or what the server has had already would make it seem to need fewer
        if not (self._is_safe(plan) and (proof := await self._oracle.attempt(plan, self._oracle.effort, fresh))):
            return None
        self._hold(proof, case.stored_finding.plan.times)
        return plan

    def _hold(self, proof: Proof, times: int) -> None:
        case = self.case
        assert case
        last_copy = proof.results[(proof.plan.times - 1) * proof.once.size :]
        case.proof = proof if times > 1 else dataclasses.replace(proof, plan=proof.once, results=last_copy)
        case.stored_finding = replace(case.stored_finding, plan=case.proof.plan)

    async def _confirm(self) -> Proof | None:
        oracle = self._oracle
        lead = self._lead
        episode = lead.proof.once
        if proof := await oracle.attempt(episode, Effort()):
            return proof
        if stem := next(filter(None, (_common_start(lead.symptom, other) for other in oracle.others)), None):
            oracle.symptom = stem
        proof = await oracle.attempt(episode, self._effort(_FIRST_TRIES * episode.size, _GUESSING_SHARE))
        if not (proof or self._doubtful):
            proof = await self._wear_out() or await oracle.attempt(episode, self._long_effort(episode))
        if not proof:
            return await self._replay_history()
        oracle.change(Effort.like(dataclasses.replace(proof, plan=replace(proof.plan, times=proof.plan.times + 1))))
        return proof

    async def _wear_out(self) -> Proof | None:
        """The episode may only have been the last straw."""
        scope = self._runner.scope
        history = Plan(self._lead.history)
        if not (history.waves and self._lead.symptom.lasting):
            return None
        forgotten = self._lead.wear / history.size
        for plan in filter(self._is_safe, guesses(history, scope)):
            requests = math.ceil(_WEAR_TIMES * forgotten * requests_to_match(plan, history, scope))
            proof = await self._oracle.attempt(plan, self._effort(requests, _GUESSING_SHARE))
            if proof and not proof.fresh and self._runner.executor.can_restart:  # earlier guesses wore the server too
                proof = await self._oracle.attempt(plan, self._effort(requests, _REPEATING_SHARE))
            if proof:
                return proof
        return None

    def _long_effort(self, plan: Plan) -> Effort:
        requests = max(_FIRST_TRIES * plan.size, 0 if self._doubtful else _WEAR_TIMES * self._lead.wear)
        return self._effort(requests, _REPEATING_SHARE)

    def _effort(self, requests: int, share: float) -> Effort:
        return Effort(requests, share * (self._oracle.until_s - self._runner.executor.now()))

    async def _replay_history(self) -> Proof | None:
        history = Plan(self._lead.history)
        if self._doubtful or history.size <= self._lead.proof.plan.size or not self._runner.executor.can_restart:
            return None
        self._oracle.fresh = True
        return await self._oracle.attempt(history, Effort())

    async def _shrink(self, proof: Proof) -> None:
        oracle = self._oracle
        reducer = self._reducer = Reducer(self._runner, oracle, proof, self._is_safe)
        if self._is_noisy:
            reducer.kept = {(GREEDY.feature, GREEDY.variant)}  # sampling would add luck to the habit
        await reducer.reduce()
        proofs = await self._count(reducer.proof)
        if not (proofs or self._doubtful) and self._start_afresh():
            return await self._shrink(proof)  # trials that passed had done part of the work of the one that failed
        if self._was_served(reducer.best) and all(each.plan.times == 1 for each in proofs) and self._start_afresh():
            self._reducer = None  # its case holds only on this worn server
            if (
                worn := await oracle.attempt(reducer.best, self._long_effort(reducer.best))
                or await self._replay_history()
            ):
                oracle.change(Effort.like(worn))
                await self._shrink(worn)
            return
        slowest = max(proofs, key=lambda each: each.plan.times, default=reducer.proof)
        if slowest.plan.times > 1 and not oracle.effort.requests:  # so some plans were given up too soon
            oracle.change(Effort.like(slowest))
            return await self._shrink(slowest)
        reducer.proof = slowest
        budget = await is_token_budget(reducer, self._runner.scope, self._max_concurrency)
        self._conclude(reducer, [each.plan.times for each in proofs], minimal=True, budget=budget)

    def _was_served(self, plan: Plan) -> bool:
        """This very request was fine in the survey. If it always fails now, the server is broken for such requests."""
        survives = not self._lead.symptom.lasting and self._lead.symptom.family != ANSWER
        return survives and plan.size == 1 and next(plan.specs) in self._recheck.served

    def _start_afresh(self) -> bool:
        """Give every later trial a restarted server. False if they have one already, or cannot."""
        oracle = self._oracle
        if oracle.fresh or not self._runner.executor.can_restart:
            return False
        oracle.fresh = True
        oracle.change(oracle.effort)
        return True

    async def _count(self, best: Proof) -> list[Proof]:
        """Afresh, since the trial that made it the best is a biased sample. Only restarts are too dear for that."""
        plan = best.once
        dear = self._oracle.symptom.lasting or self._oracle.fresh
        proofs = [best] if dear and best.fresh else []
        while len(proofs) < (_COUNTS_WITH_RESTARTS if dear else _COUNTS):
            is_slow = self._oracle.symptom.family == "hang" or sum(each.seconds for each in proofs) > _COUNTING_S
            if (dear or is_slow) and _is_settled(plan, [each.plan.times for each in proofs]):
                break
            effort = self._long_effort(plan).at_least(self._oracle.effort)
            if not (proof := await self._oracle.attempt(plan, effort, fresh=dear)):
                break
            proofs.append(proof)
        return proofs

    def _conclude(self, reducer: Reducer, counts: list[int], minimal: bool, budget: bool) -> None:
        proof = reducer.proof
        usual = fmean(counts or [proof.plan.times])
        # Too few counts cannot tell wear from luck. New requests serve for both, and repeated ones may not.
        may_be_wear = len(counts) < 2 and (self._oracle.symptom.lasting or self._oracle.fresh)
        times = proof.plan.times if _is_history(counts) or may_be_wear or usual > _MOST_TRIES else 1
        tries = 1 if usual == 1 or _is_history(counts) else math.ceil(_TRIES_MARGIN * usual / times)
        plan = replace(proof.plan, times=times)
        avoid_rule = avoid_rule_of(plan, reducer, self._runner.scope, minimal, tries, budget)
        stored_finding = StoredFinding(
            symptom=self._oracle.symptom,
            plan=plan,
            avoid_rules=(avoid_rule,) if avoid_rule else (),
            tries=tries,
            minimal=minimal,
        )
        self.case = ConfirmedFailure(stored_finding, proof, reducer.waves_needed, counts)
        self._hold(proof, times)


def _is_history(counts: list[int]) -> bool:
    return len(counts) > 1 and min(counts) > 1 and min(counts) >= _ALIKE * max(counts)


def _is_settled(plan: Plan, counts: list[int]) -> bool:
    """Two small counts are often alike by luck."""
    telling = len(counts) > 2 or sum(counts) > _MOST_TRIES or any(map(leaves_state_after, plan.specs))
    return set(counts) == {1} or (telling and _is_history(counts))


def _common_start(one: FailureSignature, other: FailureSignature) -> FailureSignature | None:
    """Return a signature that fits both, if they are one error that goes on to quote the prompt or the answer."""
    start = common_start(one.words, other.words)
    return replace(one, words=start) if start and other.matches(replace(one, words=start)) else None
