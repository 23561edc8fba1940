"""Writes a hunt down as it goes, so that one that is killed keeps what it had."""

from collections.abc import Collection

from msgspec.structs import asdict, replace

from loadgen.model.events import Found, Inquest, Rechecked, Surveyed, Suspected, Withdrawn
from loadgen.model.failure import Failure
from loadgen.model.hunt import HuntFinding, Sighted, Status, Unconfirmed
from loadgen.model.job import Job
from loadgen.model.recipe import Plan, Symptom
from loadgen.model.record import title_of
from loadgen.report.reproducer import Reproducer, write_reproducer
from loadgen.report.sought import sought_in
from loadgen.report.words import hunting, plans
from loadgen.runner.confirm import confirm
from loadgen.runner.hunt import evidence
from loadgen.runner.hunt.counts import Counts
from loadgen.runner.hunt.grounds import ServerGrounds
from loadgen.runner.session import Session
from loadgen.search.hunt.hunter import Brief
from loadgen.search.hunt.investigation import Case
from loadgen.search.hunt.ledger import Bug
from loadgen.search.hunt.oracle import Proof
from loadgen.search.hunt.survey import Menu
from loadgen.search.hunt.symptoms import ANSWER
from loadgen.server.probe import patience
from loadgen.store.folder import finding_name, remove_incident, unconfirmed_name
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.table import NAMES


class HuntKeeper:
    def __init__(self, session: Session, grounds: ServerGrounds, scope: Scope, brief: Brief, counts: Counts) -> None:
        self._session = session
        self._recorder = session.recorder
        self._fold = session.recorder.fold
        self._log = self._fold.hunt
        self._grounds = grounds
        self._scope = scope
        self._brief = brief
        self._counts = counts
        self._episodes = self._log.episodes
        self._suspects = max(self._log.unconfirmed, default=0)
        self._last: tuple[Job, Reproducer] | None = None  # what `found` wrote

    def on_surveying(self) -> None:
        self._session.progress.doing(hunting.SURVEYING)

    def on_survey(self, menu: Menu) -> None:
        unsupported = {name: hunting.why_unsupported(name, said) for name, said in sorted(menu.unsupported.items())}
        skipped = sorted(set(NAMES) - set(self._brief.features))
        self._recorder.log(Surveyed(features=sorted(menu.touches), unsupported=unsupported, skipped=skipped))
        if self._scope.window < self._scope.endpoint.calibration.window and {"window-edge", "block-edge"} & {
            *menu.touches
        }:
            self._recorder.warn(hunting.EDGES_ARE_NEAR)
        self._session.progress.note(hunting.surveyed(len(menu.touches), list(unsupported)))

    def on_episode(self, plan: Plan) -> None:
        self._episodes += 1
        self._session.progress.doing(hunting.episode(self._episodes, plan, plans.features_of(plan, self._scope)))

    def on_sent(self, new_pairs: list[tuple[str, str]], steered: Collection[str]) -> None:
        self._counts.add_episode(new_pairs, steered)

    def on_investigating(self, symptom: Symptom) -> None:
        self._session.progress.doing(hunting.investigating(symptom))

    def on_investigated(self, seconds: float) -> None:
        self._counts.add_investigation(seconds)

    def on_habit(self, check: str) -> None:
        if title_of(check) not in self._fold.habits:
            self._recorder.log(Inquest(trial=0, check=title_of(check), kinds=["default"], ruling="habit", requests=0))
            self._recorder.warn(hunting.habit(check))

    def on_unexplained(self, check: str) -> None:
        if title_of(check) not in self._fold.not_repeated:
            ruling = Inquest(trial=0, check=title_of(check), kinds=["default"], ruling="not_repeated", requests=0)
            self._recorder.log(ruling)

    def suspect(self, bug: Bug, proof: Proof, why: str) -> None:
        if not bug.number:
            self._suspects += 1
            bug.number = self._suspects
        if earlier := self._log.unconfirmed.get(bug.number):
            unconfirmed = replace(earlier.unconfirmed, seen=bug.seen, why=why)
            self._recorder.log(replace(earlier, unconfirmed=unconfirmed, trail=bug.trail))
            return
        folder = unconfirmed_name(bug.number)
        failure = evidence.failure_of(bug.trail.symptom, proof, folder)
        evidence.write_evidence(self._fold.folder / folder, self._fold.run, self._job_for(bug, proof), proof, failure)
        unconfirmed = Unconfirmed(**asdict(self._sighted(bug, failure, self._recorder.now())), why=why)
        self._recorder.log(Suspected(unconfirmed=unconfirmed, failure=failure, trail=bug.trail))

    def withdraw(self, bug: Bug) -> None:
        self._recorder.log(Withdrawn(id=bug.number))
        remove_incident(self._fold.folder / unconfirmed_name(bug.number))

    def rechecked(self, bug: Bug, status: Status) -> None:
        known = replace(self._log.known[bug.number].known, status=status)
        self._recorder.log(Rechecked(known=known, trail=bug.trail))

    def recurred(self, bug: Bug) -> None:
        """A failure may come all night, so its count is written only each time that it has doubled."""
        number = bug.number
        if bug.standing == "known":
            if self._log.known[number].known.status != "shows" or self._log.known[number].trail != bug.trail:
                self.rechecked(bug, "shows")
        elif bug.standing == "finding":
            found = self._log.findings[number]
            if bug.trail != found.trail or bug.seen >= 2 * found.finding.seen:
                self._recorder.log(replace(found, finding=replace(found.finding, seen=bug.seen), trail=bug.trail))

    def found(self, bug: Bug, case: Case) -> None:
        bug.number = bug.number or max(self._log.findings, default=0) + 1
        folder = finding_name(bug.number)
        proof = case.proof
        job = self._job_for(bug, proof)
        failure = evidence.failure_of(bug.trail.symptom, proof, folder)
        earlier = self._log.findings.get(bug.number)
        finding = HuntFinding(
            **asdict(self._sighted(bug, failure, earlier.finding.found_s if earlier else self._recorder.now())),
            attempts=case.attempts,
            reproduced=case.reproduced,
            needs=plans.needs(bug.trail, self._scope),
            minimal=bug.trail.minimal,
            script=False,
        )
        finding.requests = len(proof.shots)
        reproducer = self._reproducer(job, case, finding, failure)
        evidence.write_evidence(self._fold.folder / folder, self._fold.run, job, proof, failure)
        write_reproducer(self._fold.folder / folder, self._fold, job, reproducer)
        self._last = job, reproducer
        self._recorder.log(Found(finding=finding, failure=failure, trail=bug.trail))

    async def run_script(self, bug: Bug) -> bool:
        assert self._last
        job, reproducer = self._last
        found = self._log.findings[bug.number]
        ran = await confirm(self._session, job, self._fold.folder / found.finding.folder, reproducer)
        finding = found.finding
        counted = replace(finding, attempts=finding.attempts + 1, reproduced=finding.reproduced + ran.reproduced)
        self._recorder.log(replace(found, finding=replace(counted, script=ran.reproduced)))
        return ran.reproduced

    def _job_for(self, bug: Bug, proof: Proof) -> Job:
        return evidence.impatient(self._grounds.job, bug.trail.symptom, self._brief.hang_s, proof.silent_s)

    def _sighted(self, bug: Bug, failure: Failure, found_s: float) -> Sighted:
        trail = bug.trail
        return Sighted(
            id=bug.number,
            title=plans.title(trail, failure, self._scope, shrunk=bug.standing == "finding"),
            outcome=failure.outcome or "",
            check=failure.check,
            message=failure.message,
            features=plans.features_of(trail.plan, self._scope),
            requests=trail.plan.size,
            folder=failure.incident or "",
            lasting=trail.symptom.lasting,
            seen=bug.seen,
            found_s=round(found_s, 3),
        )

    def _reproducer(self, job: Job, case: Case, finding: HuntFinding, failure: Failure) -> Reproducer:
        proof = case.proof
        witness = None
        if case.trail.symptom.family == ANSWER and proof.witness:
            witness = [shot.record for shot in proof.shots].index(proof.witness.record)
        return Reproducer(
            case=tuple(shot.heard.request for shot in proof.shots),
            failure=failure,
            sought=sought_in([evidence.sighting_of(failure)]),
            finding=finding.needs,
            repeats=case.trail.repeats,
            log=evidence.log_of(proof),
            probe=self._session.supervisor.prober.control(job),
            patience_s=patience(job),
            trial_s=proof.seconds,
            witness=witness,
            irrelevant=plans.irrelevant(case.original, case.trail, self._scope),
            title=finding.title,
        )
