"""What becomes of a failure that shows: it is known already, or a habit, or unconfirmed, or a finding."""

import dataclasses
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from loadgen.commands.hunt.avoidance import breaks_rule
from loadgen.commands.hunt.episodes import Pair
from loadgen.commands.hunt.investigation import Candidate, ConfirmedFailure, Investigation
from loadgen.commands.hunt.known_bugs import Bug, KnownBugs
from loadgen.commands.hunt.recheck import HuntRecheck
from loadgen.commands.hunt.runner import Attempt, PlanRunner, Waiting
from loadgen.commands.hunt.shrinking import Effort, Oracle, OutOfTime, Proof
from loadgen.commands.hunt.survey import SupportedFeatures
from loadgen.errors import Inconclusive
from loadgen.model.hunt import Status, StoredFinding
from loadgen.model.signature import ANSWER, FailureSignature
from loadgen.model.spec import Plan, RequestSpec
from loadgen.protocols.faults import is_refusal
from loadgen.workload.features.table import kind_of

# Whoever writes down what a hunt does.


class HuntListener(Protocol):
    def on_surveying(self) -> None: ...
    def on_survey(self, menu: SupportedFeatures) -> None: ...
    def on_episode(self, plan: Plan) -> None: ...
    def on_episode_sent(self, new_pairs: list[Pair], avoided: Collection[str]) -> None: ...
    def on_investigating(self, symptom: FailureSignature) -> None: ...
    def on_investigated(self, seconds: float) -> None: ...
    def on_idle_behaviour(self, check: str) -> None: ...

    def on_unexplained(self, check: str) -> None:
        """An answer failed the check, and neither load nor the model was shown to be the cause."""

    def save_unconfirmed(self, bug: Bug, proof: Proof, why: str) -> None: ...
    def withdraw_unconfirmed(self, bug: Bug) -> None: ...
    def save_retest(self, bug: Bug, status: Status) -> None: ...

    def save_recurrence(self, bug: Bug) -> None:
        """Its count has gone up, and its trail may have changed."""

    def save_finding(self, bug: Bug, case: ConfirmedFailure) -> None:
        """Write it down with its script. It may be called again, with a better case."""

    async def run_script(self, bug: Bug) -> bool:
        """Whether the script reproduced it."""


# What becomes of a failure that shows: it is known already, or a habit, or unconfirmed, or a finding.


_MOST_LEADS = 8  # waiting. A failure that is dropped will show again.
MOST_ENTRIES = 100  # of each standing, so that the disk is bounded whatever the server does
# One investigation gets this share of the hunt, but time for some restarts, and never more than the last share.
_SHARE = 1 / 7
_RESTARTS = 15
_SHORTEST_S = 40.0
_LARGEST_SHARE = 1 / 2
_SCRIPT_RESTARTS = 2  # and a second: kept back at the hunt's end, for running the script
_SPARE_SHARE = 0.3  # while investigations have taken less, one may go to another way of a harmless bug
_WEDGED_HANGS = 1.5  # times the wait for a hang, since an adapter may be loading
_ASK_AGAIN_S = 1.0
_PATIENT_TRIES = 3
_SLOW_SHARE = 0.5  # of the time after which it was given up
_RECHECKS = 3  # times the tries that a known finding took


class Triage:
    def __init__(
        self, runner: PlanRunner, habits: HuntRecheck, known_bugs: KnownBugs, writer: HuntListener, max_concurrency: int
    ) -> None:
        self.takes_greedy = False
        self._runner = runner
        self._recheck = habits
        self._known_bugs = known_bugs
        self._writer = writer
        self._max_concurrency = max_concurrency
        self._leads: deque[Candidate] = deque()
        self._spent_s = 0.0

    async def follow(self, attempt: Attempt | None = None) -> None:
        """Look into what the attempt showed, and into every other failure that is met meanwhile."""
        if attempt:
            self._leads += self._leads_in(attempt)[:_MOST_LEADS]
        while self._leads or self._take_unplanned():
            lead = self._leads[0]  # it stays there until it is settled, for `leave_open`
            began_s = self._runner.executor.now()
            if not (self._is_known(lead) or (attempt and attempt.quick and lead.symptom.family == "hang")):
                try:
                    await self._look_into(lead)
                finally:
                    seconds = self._runner.executor.now() - began_s
                    self._spent_s += seconds
                    self._writer.on_investigated(seconds)
            self._leads.popleft()

    def leave_open(self) -> None:
        """The hunt is over. Whatever it had not settled is kept as unconfirmed."""
        while self._leads or self._take_unplanned():
            lead = self._leads.popleft()
            if not (self._is_usual(lead) or self._known_bugs.may_follow(lead.symptom, lead.proof.plan, lead.beside)):
                self._keep_open(lead)

    def _take_unplanned(self) -> bool:
        """Queue the next failure of a probe or of preflight, unless it is a known bug. Return True if one waits."""
        while self._runner.unplanned_failures and not self._leads:
            self._leads += [
                lead for lead in self._leads_in(self._runner.unplanned_failures.popleft()) if not self._is_listed(lead)
            ]
        return bool(self._leads)

    def _is_listed(self, lead: Candidate) -> bool:
        return any(bug.looks_like(lead.symptom) for bug in self._known_bugs.of("finding", "known"))

    def _is_usual(self, lead: Candidate) -> bool:
        """True for what a healthy server does all the time: a full queue, or what this model also does when idle."""
        witness = lead.proof.witness
        if witness and witness.record.outcome == "throttled" and not lead.symptom.lasting:
            return True
        return lead.is_doubtful and lead.symptom.words in self._recheck.habitual

    def _keep_open(self, lead: Candidate) -> None:
        """Keep it as unconfirmed, but only once. A second count would fail the hunt with no proof."""
        is_settled = self._is_listed(lead) or any(
            bug.looks_like(lead.symptom) for bug in self._known_bugs.of("refusal")
        )
        if not (is_settled or self._known_bugs.suspect_like(lead.symptom)) and (suspect := self._note(lead)):
            self._writer.save_unconfirmed(suspect, lead.proof, "no_time")

    def _withdraw(self, suspect: Bug | None) -> None:
        if suspect:
            self._known_bugs.bugs.remove(suspect)
            self._writer.withdraw_unconfirmed(suspect)

    async def recheck(self, bug: Bug) -> None:
        """One of an earlier hunt's. Without a restart, trying one that ends the server would end this hunt."""
        stored_finding = bug.stored_finding
        if stored_finding.symptom.lasting and not self._runner.executor.can_restart:
            return
        self._writer.on_investigating(stored_finding.symptom)
        effort = Effort(_RECHECKS * stored_finding.repeats * stored_finding.plan.size)
        with suppress(OutOfTime):
            shows = await self._oracle(stored_finding.symptom).attempt(replace(stored_finding.plan, times=1), effort)
            bug.status = "known" if shows else "mended"
            self._writer.save_retest(bug, "shows" if shows else "mended")

    async def take_up(self, suspect: Bug) -> None:
        """One that a hunt was looking into when it was killed."""
        await self._investigate(_lead_of(suspect.stored_finding), suspect)

    async def finish(self, finding: Bug) -> None:
        """One that a hunt had written down when it was stopped, before its script had shown it."""
        stored_finding = finding.stored_finding
        if stored_finding.finished or (stored_finding.symptom.lasting and not self._runner.executor.can_restart):
            return
        self._writer.on_investigating(stored_finding.symptom)
        lead = _lead_of(stored_finding)
        oracle = self._oracle(stored_finding.symptom)
        investigation = Investigation(
            self._runner, self._recheck, oracle, lead, self._safety_of(lead), self._max_concurrency
        )
        await investigation.resume(stored_finding)
        if investigation.case:
            await self._hand_over(finding, investigation)
        else:
            finding.stored_finding = replace(finding.stored_finding, finished=True)
            self._writer.save_recurrence(finding)

    def _leads_in(self, attempt: Attempt) -> list[Candidate]:
        history = self._runner.history
        waves = tuple(history.waves) if attempt.failures else ()
        beside = tuple(shown.symptom for shown in attempt.failures)
        leads = []
        for shown in attempt.failures:
            symptom = shown.symptom
            if symptom.family == ANSWER:
                shown = shown._replace(result=self._recheck.likeliest(symptom.words, attempt.results))
            elif shown.result and shown.result.spec in self._recheck.refused and not symptom.lasting:
                continue  # the survey saw this request refused, and it was only sent again with the rest
            if shown.result or symptom.family != ANSWER:
                leads.append(Candidate(symptom, Proof.of(attempt, shown), waves, history.requests, beside))
        return leads

    def _note_others(self, attempt: Attempt) -> None:
        """Failures that an investigation meets. It waits too briefly to call a hang, and leaves answers to episodes."""
        for lead in self._leads_in(attempt):
            waiting = any(lead.symptom.matches(other.symptom) for other in self._leads)
            if lead.symptom.family not in ("hang", ANSWER) and not waiting and len(self._leads) < _MOST_LEADS:
                self._leads.append(lead)

    def _is_known(self, lead: Candidate) -> bool:
        has_time = self._spent_s < _SPARE_SHARE * self._runner.executor.now()
        if bug := self._known_bugs.recurrence(lead.symptom, lead.proof.plan, lead.wear, has_time):
            self._recurred(bug)
        return bool(bug) or self._known_bugs.may_follow(lead.symptom, lead.proof.plan, lead.beside)

    def _recurred(self, bug: Bug) -> None:
        bug.seen += 1
        if bug.status == "mended":
            bug.status = "known"
        if bug.status != "refusal":
            self._writer.save_recurrence(bug)

    async def _look_into(self, lead: Candidate) -> None:
        witness = lead.proof.witness
        if lead.symptom.family == ANSWER:
            return await self._look_into_answer(lead)
        if witness and witness.record.outcome == "throttled" and not lead.symptom.lasting:
            return await self._look_into_throttling(lead, witness.spec)
        if lead.symptom == FailureSignature(family="hang") and witness and not witness.request.stream:
            return await self._look_into_silence(lead)
        # A refusal is nothing until it is shown to need other requests.
        if witness and is_refusal(witness.record) and not lead.symptom.lasting:
            await self._investigate(lead, None)
        elif named := self._known_bugs.named_by(lead.symptom):  # only its way is new, so it is never left unconfirmed
            if not await self._investigate(lead, None):
                named.investigations += 1
                self._recurred(named)
        else:
            await self._suspect(lead)

    async def _look_into_throttling(self, lead: Candidate, spec: RequestSpec) -> None:
        """Back-pressure clears. One that turns a kind of request away from an idle server for good is a wedge."""
        runner = self._runner
        until_s = runner.executor.now() + _WEDGED_HANGS * runner.hang_s
        attempt = await runner.send_alone(spec)
        while shown := next((each for each in attempt.failures if each.symptom == lead.symptom), None):
            if runner.executor.now() > until_s:
                return await self._suspect(dataclasses.replace(lead, proof=Proof.of(attempt, shown)))
            attempt = await runner.attempt(Plan(((replace(spec, at=_ASK_AGAIN_S),),)), probed=False)
            attempt = dataclasses.replace(attempt, plan=Plan(((kind_of(spec),),)))

    async def _look_into_silence(self, lead: Candidate) -> None:
        """An answer that is not streamed gives no sign of progress, so slow work looks like a hang."""
        runner = self._runner
        plan = lead.proof.once
        for _ in range(_PATIENT_TRIES):
            attempt = await runner.attempt(plan, Waiting.PATIENT)
            if any(shown.symptom.family == "hang" or shown.symptom.lasting for shown in attempt.failures):
                return await self._suspect(lead)
            if attempt.seconds > _SLOW_SHARE * lead.proof.seconds:
                return  # only slow, and later waves are given as long
        if suspect := self._note(lead):
            self._writer.save_unconfirmed(suspect, lead.proof, "not_repeated")

    async def _look_into_answer(self, lead: Candidate) -> None:
        check = lead.symptom.words
        assert lead.proof.witness
        every_one = all(check in result.flaws for result in lead.proof.results[-len(lead.proof.plan.waves[-1]) :])
        # Time lost on stray answers must not leave none for a kind of request that goes wrong in bulk.
        account = f"{check} in bulk" if self._recheck.is_bulk(check, lead.proof.witness, lead.proof.results) else check
        if not (every_one or self._recheck.has_time_for(account)):
            return
        began_s = self._runner.executor.now()
        symptom = await self._recheck.triage(check, lead.proof.witness)
        if symptom and symptom.lasting:
            lead = dataclasses.replace(lead, symptom=symptom)
            return None if self._is_known(lead) else await self._suspect(lead)
        if not (symptom and self._recheck.has_time_for(account) and await self._investigate(lead, None)):
            self._recheck.waste(account, self._runner.executor.now() - began_s)
        if check in self._recheck.habitual:
            self._writer.on_idle_behaviour(check)
        elif not self._is_listed(lead):
            self._writer.on_unexplained(check)

    async def _suspect(self, lead: Candidate) -> None:
        """It is written down first, in case the hunt is killed."""
        if suspect := self._note(lead):
            self._writer.save_unconfirmed(suspect, lead.proof, "no_time")
            await self._investigate(lead, suspect)

    def _note(self, lead: Candidate) -> Bug | None:
        """Gives its entry, if it is to be tried. One that keeps coming is tried each time that its count doubles."""
        stored_finding = StoredFinding(symptom=lead.symptom, plan=lead.proof.plan)
        if suspect := self._known_bugs.suspect_like(lead.symptom):
            suspect.seen += 1
            if suspect.seen.bit_count() > 1:
                return None
            suspect.stored_finding = stored_finding
        elif len(self._known_bugs.of("suspect")) < MOST_ENTRIES:
            suspect = Bug(stored_finding, "suspect")
            self._known_bugs.bugs.append(suspect)
        return suspect

    async def _investigate(self, lead: Candidate, suspect: Bug | None) -> bool:
        """Whether it came to something."""
        self._writer.on_investigating(lead.symptom)
        oracle = self._oracle(lead.symptom)
        investigation = Investigation(
            self._runner, self._recheck, oracle, lead, self._safety_of(lead), self._max_concurrency
        )
        try:
            await investigation.run()
        except Inconclusive:
            if investigation.case and suspect:
                self._enter(investigation, suspect)
            elif suspect:
                self._writer.save_unconfirmed(suspect, lead.proof, "no_restart")
            raise
        if not (investigation.case and await investigation.is_true(oracle.until_s + self._budget_s() / 2)):
            in_time = self._runner.executor.now() < self._runner.end_s - self._closing_s()
            if suspect:
                self._writer.save_unconfirmed(suspect, lead.proof, "not_repeated" if in_time else "no_time")
            elif not in_time and not self._is_usual(lead):
                self._keep_open(lead)
            return False
        if bug := self._enter(investigation, suspect):
            oracle.until_s = self._runner.executor.now() + self._budget_s() / 2
            await self._hand_over(bug, investigation)
        return True

    def _enter(self, investigation: Investigation, suspect: Bug | None) -> Bug | None:
        """Gives the finding, if it is new or has got a better case."""
        case = investigation.case
        assert case
        known_bugs = self._known_bugs
        bug = None
        if investigation.is_refusal:
            if len(known_bugs.of("refusal")) < MOST_ENTRIES:
                known_bugs.bugs.append(Bug(case.stored_finding, "refusal"))
        elif twin := known_bugs.twin_of(case.stored_finding):
            known_bugs.merge(twin, case.stored_finding)
            self._recurred(twin)
            if twin.status == "finding" and case.stored_finding.minimal and not twin.stored_finding.minimal:
                bug = twin  # this time it was shrunk to the end
        elif len(known_bugs.of("finding")) < MOST_ENTRIES:
            bug = Bug(case.stored_finding, "finding", seen=suspect.seen if suspect else 1)
            known_bugs.bugs.append(bug)
            self._writer.save_finding(bug, case)
        self._withdraw(suspect or known_bugs.suspect_like(case.stored_finding.symptom))
        return bug

    async def _hand_over(self, bug: Bug, investigation: Investigation) -> None:
        try:
            with suppress(OutOfTime):
                await investigation.dress(self.takes_greedy)
            if not await self._script_shows(bug, investigation):
                with suppress(OutOfTime):
                    if await investigation.try_harder():
                        await self._script_shows(bug, investigation)
        finally:
            bug.stored_finding = replace(bug.stored_finding, finished=True)
            self._writer.save_recurrence(bug)

    async def _script_shows(self, bug: Bug, investigation: Investigation) -> bool:
        assert investigation.case
        stored_finding = investigation.case.stored_finding
        avoid_rules = tuple(dict.fromkeys((*bug.stored_finding.avoid_rules, *stored_finding.avoid_rules)))
        bug.stored_finding = replace(
            stored_finding,
            aliases=bug.stored_finding.aliases,
            avoid_rules=avoid_rules,
            finished=bug.stored_finding.finished,
        )
        self._writer.save_finding(bug, investigation.case)
        await self._runner.ready(fresh=True)
        shows = await self._writer.run_script(bug)
        if shows and bug.stored_finding.symptom.sentinel:
            self._runner.executor.require_restart()
        await self._runner.after_others(bug.stored_finding.plan)
        return shows

    def _safety_of(self, lead: Candidate) -> Callable[[Plan], bool]:
        scope = self._runner.scope
        bugs = self._known_bugs.of("finding", "known", "refusal")
        in_the_way = [bug for bug in bugs if not bug.is_harmless or bug.looks_like(lead.symptom)]
        avoid_rules = [
            avoid_rule for bug in in_the_way for avoid_rule in bug.stored_finding.avoid_rules if avoid_rule.together
        ]
        avoid_rules = [avoid_rule for avoid_rule in avoid_rules if not breaks_rule(lead.proof.plan, avoid_rule, scope)]
        return lambda plan: not any(breaks_rule(plan, avoid_rule, scope) for avoid_rule in avoid_rules)

    def _oracle(self, symptom: FailureSignature) -> Oracle:
        until_s = min(self._runner.executor.now() + self._budget_s(), self._runner.end_s - self._closing_s())
        return Oracle(self._runner, self._recheck, symptom, until_s, self._note_others)

    def _budget_s(self) -> float:
        whole_s = self._runner.end_s
        restarts_s = _RESTARTS * self._runner.executor.restart_s
        return min(_LARGEST_SHARE * whole_s, max(_SHARE * whole_s, _SHORTEST_S, restarts_s))

    def _closing_s(self) -> float:
        return 1 + _SCRIPT_RESTARTS * self._runner.executor.restart_s


def _lead_of(stored_finding: StoredFinding) -> Candidate:
    """The journal keeps a plan, and none of its answers."""
    proof = Proof(stored_finding.plan, [], None, None, seconds=0.0, silent_s=0.0)
    return Candidate(stored_finding.symptom, proof, wear=stored_finding.plan.size)
