"""A proof as a failure, an incident and a reproducer."""

from pathlib import Path

from msgspec.structs import replace

from loadgen.checks.table import BY_NAME, convict
from loadgen.model.failure import Aftermath, Failure, Sighting, signature
from loadgen.model.incident import Witness
from loadgen.model.job import Job, Timeouts
from loadgen.model.recipe import Symptom
from loadgen.model.record import Record
from loadgen.model.run import Run
from loadgen.model.traffic import Seen
from loadgen.report.failures import describe_failure
from loadgen.report.incident import describe_incident
from loadgen.runner.hunt.wave import SILENCES
from loadgen.search.hunt.oracle import Proof
from loadgen.search.hunt.symptoms import ANSWER
from loadgen.store.files import disk_error
from loadgen.store.flight import Scene
from loadgen.store.incidents import write_incident

# Times the hunt's own wait for a hang. The script's reader may have a slower server, or its model still to load.
_OTHER_SCRIPTS_WAIT = 3


def failure_of(symptom: Symptom, proof: Proof, folder: str) -> Failure:
    after = proof.remains.after if proof.remains else Aftermath(state="recovered")
    if symptom.sentinel:
        after = replace(after, state="erroring")
    if after.state == "hung":  # the probe's own wait was a short one, since the hang was known by then
        after = replace(after, message=SILENCES["timeout"])
    failure = describe_failure(_failed_record(symptom, proof), after)
    if failure.server_said and proof.remains:
        failure.server_said = proof.remains.last_words or failure.server_said
    return replace(failure, incident=folder, at_s=None, reason="errors" if proof.witness else "probe")


def _failed_record(symptom: Symptom, proof: Proof) -> Record | None:
    if not proof.witness:
        return None
    record = replace(proof.witness.record)
    flaws = proof.witness.heard.flaws
    if symptom.family == ANSWER and symptom.words in flaws:
        convict(record, BY_NAME[symptom.words], flaws[symptom.words])
    return record


def sighting_of(failure: Failure) -> Sighting:
    return Sighting(failure, frozenset({signature(failure.probe_message)} if failure.probe_message else ()))


def impatient(job: Job, symptom: Symptom, hang_s: float, work_s: float) -> Job:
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
    for shot in proof.shots:
        request = shot.heard.request
        role = "failed" if proof.witness and shot.record is proof.witness.record else "overlap"
        record = (
            replace(shot.record, outcome=failure.outcome, error=failure.message) if role == "failed" else shot.record
        )
        witnesses.append(Witness(Seen(request, request.at, record), role))
    incident = describe_incident(run, job, Scene(witnesses), failure, sighting_of(failure).signatures, None)
    if failure.family == "hang":
        incident.judging |= {"stall_timeout": job.timeouts.stall, "first_token_timeout": job.timeouts.first_token}
    bodies = [shot.heard.request.body or b"" for shot in proof.shots]
    try:
        write_incident(folder, incident, bodies, log_of(proof), job.target.secrets)
    except OSError as error:
        raise disk_error(error, folder) from None


def log_of(proof: Proof) -> list[str]:
    return proof.remains.after.log_tail if proof.remains else []
