"""Writes a hunt down as it goes, so that one that is killed keeps what it had."""

from collections.abc import Collection
from pathlib import Path

from msgspec.structs import asdict, replace

from loadgen.checks.table import BY_NAME, convict
from loadgen.commands.hunt.counts import Counts
from loadgen.commands.hunt.describe import (
    EDGES_ARE_NEAR,
    SURVEYING,
    episode,
    features_of,
    habit,
    investigating,
    irrelevant,
    needs,
    surveyed,
    title,
    why_unsupported,
)
from loadgen.commands.hunt.investigation import ConfirmedFailure
from loadgen.commands.hunt.known_bugs import Bug
from loadgen.commands.hunt.loop import HuntConfig
from loadgen.commands.hunt.shrinking import Proof
from loadgen.commands.hunt.survey import SupportedFeatures
from loadgen.model.answers import Seen
from loadgen.model.endpoint import Job, Timeouts
from loadgen.model.events import Found, KnownRetested, Recheck, Surveyed, Suspected, Withdrawn
from loadgen.model.failure import Aftermath, Failure, Occurrence, Witness
from loadgen.model.hunt import HuntFailure, HuntFinding, Status, Unconfirmed
from loadgen.model.record import Record, title_of
from loadgen.model.run import Run
from loadgen.model.signature import ANSWER, FailureSignature
from loadgen.model.spec import Plan
from loadgen.report.failures import describe_failure, describe_incident
from loadgen.repro.case import Reproducer, sought_in
from loadgen.repro.files import write_reproducer
from loadgen.server.probe import patience
from loadgen.session.confirm import confirm
from loadgen.session.executor import ServerExecutor
from loadgen.session.session import Session
from loadgen.session.wave import SILENCES
from loadgen.store.flight import Scene
from loadgen.store.folder import disk_error, finding_name, remove_incident, unconfirmed_name
from loadgen.store.incidents import write_incident
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.table import NAMES

# A proof as a failure, an incident and a reproducer.


# Times the hunt's own wait for a hang. The script's reader may have a slower server, or its model still to load.
_OTHER_SCRIPTS_WAIT = 3


def failure_of(symptom: FailureSignature, proof: Proof, folder: str) -> Failure:
    after = proof.server_check.after if proof.server_check else Aftermath(state="recovered")
    if symptom.sentinel:
        after = replace(after, state="erroring")
    if after.state == "hung":  # the probe's own wait was a short one, since the hang was known by then
        after = replace(after, message=SILENCES["timeout"])
    failure = describe_failure(_failed_record(symptom, proof), after)
    if failure.server_said and proof.server_check:
        failure.server_said = proof.server_check.last_words or failure.server_said
    return replace(failure, incident=folder, at_s=None, reason="errors" if proof.witness else "probe")


def _failed_record(symptom: FailureSignature, proof: Proof) -> Record | None:
    if not proof.witness:
        return None
    record = replace(proof.witness.record)
    flaws = proof.witness.all_flaws
    if symptom.family == ANSWER and symptom.words in flaws:
        convict(record, BY_NAME[symptom.words], flaws[symptom.words])
    return record


def sighting_of(failure: Failure) -> Occurrence:
    return Occurrence(failure)


def impatient(job: Job, symptom: FailureSignature, hang_s: float, work_s: float) -> Job:
    """With timeouts that let a script, or a replay, show a hang in good time. Those that the user set stay."""
    wait_s = round((1 if symptom.family == "hang" else _OTHER_SCRIPTS_WAIT) * hang_s + work_s)
    given = job.timeouts
    stall, first_token = (
        min(wait_s, getattr(given, name)) if name in given.defaults else getattr(given, name)
        for name in ("stall", "first_token")
    )
    return replace(job, timeouts=Timeouts(stall=stall, first_token=first_token, total=given.total))


def write_evidence(folder: Path, run: Run, job: Job, proof: Proof, failure: Failure) -> None:
    witnesses = []
    for result in proof.results:
        request = result.request
        role = "failed" if proof.witness and result.record is proof.witness.record else "overlap"
        record = (
            replace(result.record, outcome=failure.outcome, error=failure.message)
            if role == "failed"
            else result.record
        )
        witnesses.append(Witness(Seen(request, request.at, record), role))
    incident = describe_incident(run, job, Scene(witnesses), failure, sighting_of(failure).error_words, None)
    if failure.family == "hang":
        incident.judging |= {"stall_timeout": job.timeouts.stall, "first_token_timeout": job.timeouts.first_token}
    bodies = [result.request.body or b"" for result in proof.results]
    try:
        write_incident(folder, incident, bodies, log_of(proof), job.target.secrets)
    except OSError as error:
        raise disk_error(error, folder) from None


def log_of(proof: Proof) -> list[str]:
    return proof.server_check.after.log_tail if proof.server_check else []


# Writes a hunt down as it goes, so that one that is killed keeps what it had.


class FindingWriter:
    def __init__(
        self, session: Session, executor: ServerExecutor, scope: Scope, brief: HuntConfig, counts: Counts
    ) -> None:
        self._session = session
        self._recorder = session.recorder
        self._state = session.recorder.state
        self._log = self._state.hunt
        self._executor = executor
        self._scope = scope
        self._brief = brief
        self._counts = counts
        self._episodes = self._log.episodes
        self._suspects = max(self._log.unconfirmed, default=0)
        self._last: tuple[Job, Reproducer] | None = None  # what `found` wrote

    def on_surveying(self) -> None:
        self._session.progress.doing(SURVEYING)

    def on_survey(self, menu: SupportedFeatures) -> None:
        unsupported = {name: why_unsupported(name, said) for name, said in sorted(menu.unsupported.items())}
        skipped = sorted(set(NAMES) - set(self._brief.features))
        self._recorder.log(Surveyed(features=sorted(menu.feature_values), unsupported=unsupported, skipped=skipped))
        if self._scope.window < self._scope.endpoint.calibration.window and {"window-edge", "block-edge"} & {
            *menu.feature_values
        }:
            self._recorder.warn(EDGES_ARE_NEAR)
        self._session.progress.note(surveyed(len(menu.feature_values), list(unsupported)))

    def on_episode(self, plan: Plan) -> None:
        self._episodes += 1
        self._session.progress.doing(episode(self._episodes, plan, features_of(plan, self._scope)))

    def on_episode_sent(self, new_pairs: list[tuple[str, str]], avoided: Collection[str]) -> None:
        self._counts.add_episode(new_pairs, avoided)

    def on_investigating(self, symptom: FailureSignature) -> None:
        self._session.progress.doing(investigating(symptom))

    def on_investigated(self, seconds: float) -> None:
        self._counts.add_investigation(seconds)

    def on_idle_behaviour(self, check: str) -> None:
        if title_of(check) not in self._state.habits:
            self._recorder.log(Recheck(trial=0, check=title_of(check), kinds=["default"], ruling="habit", requests=0))
            self._recorder.warn(habit(check))

    def on_unexplained(self, check: str) -> None:
        if title_of(check) not in self._state.not_repeated:
            ruling = Recheck(trial=0, check=title_of(check), kinds=["default"], ruling="not_repeated", requests=0)
            self._recorder.log(ruling)

    def save_unconfirmed(self, bug: Bug, proof: Proof, why: str) -> None:
        if not bug.number:
            self._suspects += 1
            bug.number = self._suspects
        if earlier := self._log.unconfirmed.get(bug.number):
            unconfirmed = replace(earlier.unconfirmed, seen=bug.seen, why=why)
            self._recorder.log(replace(earlier, unconfirmed=unconfirmed, stored_finding=bug.stored_finding))
            return
        folder = unconfirmed_name(bug.number)
        failure = failure_of(bug.stored_finding.symptom, proof, folder)
        write_evidence(self._state.folder / folder, self._state.run, self._job_for(bug, proof), proof, failure)
        unconfirmed = Unconfirmed(**asdict(self._sighted(bug, failure, self._recorder.now())), why=why)
        self._recorder.log(Suspected(unconfirmed=unconfirmed, failure=failure, stored_finding=bug.stored_finding))

    def withdraw_unconfirmed(self, bug: Bug) -> None:
        self._recorder.log(Withdrawn(id=bug.number))
        remove_incident(self._state.folder / unconfirmed_name(bug.number))

    def save_retest(self, bug: Bug, status: Status) -> None:
        known = replace(self._log.known[bug.number].known, status=status)
        self._recorder.log(KnownRetested(known=known, stored_finding=bug.stored_finding))

    def save_recurrence(self, bug: Bug) -> None:
        """A failure may come all night, so its count is written only each time that it has doubled."""
        number = bug.number
        if bug.status == "known":
            if (
                self._log.known[number].known.status != "shows"
                or self._log.known[number].stored_finding != bug.stored_finding
            ):
                self.save_retest(bug, "shows")
        elif bug.status == "finding":
            found = self._log.findings[number]
            if bug.stored_finding != found.stored_finding or bug.seen >= 2 * found.finding.seen:
                self._recorder.log(
                    replace(found, finding=replace(found.finding, seen=bug.seen), stored_finding=bug.stored_finding)
                )

    def save_finding(self, bug: Bug, case: ConfirmedFailure) -> None:
        bug.number = bug.number or max(self._log.findings, default=0) + 1
        folder = finding_name(bug.number)
        proof = case.proof
        job = self._job_for(bug, proof)
        failure = failure_of(bug.stored_finding.symptom, proof, folder)
        earlier = self._log.findings.get(bug.number)
        finding = HuntFinding(
            **asdict(self._sighted(bug, failure, earlier.finding.found_s if earlier else self._recorder.now())),
            attempts=case.attempts,
            reproduced=case.reproduced,
            needs=needs(bug.stored_finding, self._scope),
            minimal=bug.stored_finding.minimal,
            script=False,
        )
        finding.requests = len(proof.results)
        reproducer = self._reproducer(job, case, finding, failure)
        write_evidence(self._state.folder / folder, self._state.run, job, proof, failure)
        write_reproducer(self._state.folder / folder, self._state, job, reproducer)
        self._last = job, reproducer
        self._recorder.log(Found(finding=finding, failure=failure, stored_finding=bug.stored_finding))

    async def run_script(self, bug: Bug) -> bool:
        assert self._last
        job, reproducer = self._last
        found = self._log.findings[bug.number]
        ran = await confirm(self._session, job, self._state.folder / found.finding.folder, reproducer)
        finding = found.finding
        counted = replace(finding, attempts=finding.attempts + 1, reproduced=finding.reproduced + ran.reproduced)
        self._recorder.log(replace(found, finding=replace(counted, script=ran.reproduced)))
        return ran.reproduced

    def _job_for(self, bug: Bug, proof: Proof) -> Job:
        return impatient(self._executor.job, bug.stored_finding.symptom, self._brief.hang_s, proof.silent_s)

    def _sighted(self, bug: Bug, failure: Failure, found_s: float) -> HuntFailure:
        stored_finding = bug.stored_finding
        return HuntFailure(
            id=bug.number,
            title=title(stored_finding, failure, self._scope, shrunk=bug.status == "finding"),
            outcome=failure.outcome or "",
            check=failure.check,
            message=failure.message,
            features=features_of(stored_finding.plan, self._scope),
            requests=stored_finding.plan.size,
            folder=failure.incident or "",
            lasting=bool(stored_finding.symptom.lasting),
            seen=bug.seen,
            found_s=round(found_s, 3),
        )

    def _reproducer(self, job: Job, case: ConfirmedFailure, finding: HuntFinding, failure: Failure) -> Reproducer:
        proof = case.proof
        witness = None
        if case.stored_finding.symptom.family == ANSWER and proof.witness:
            witness = [result.record for result in proof.results].index(proof.witness.record)
        return Reproducer(
            case=tuple(result.request for result in proof.results),
            failure=failure,
            sought=sought_in([sighting_of(failure)]),
            finding=finding.needs,
            repeats=case.stored_finding.repeats,
            log=log_of(proof),
            probe=self._session.supervisor.prober.control(job),
            patience_s=patience(job),
            trial_s=proof.seconds,
            witness=witness,
            irrelevant=irrelevant(case.original, case.stored_finding, self._scope),
            title=finding.title,
        )
