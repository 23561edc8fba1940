"""A hunt, from preflight to the end of its time."""

import anyio
from msgspec.structs import replace

from loadgen.errors import StopReason
from loadgen.report.words import hunting
from loadgen.runner.hunt.counts import Counts
from loadgen.runner.hunt.grounds import ServerGrounds
from loadgen.runner.hunt.keeper import HuntKeeper
from loadgen.runner.hunt.known import Known
from loadgen.runner.hunt.start import brief_of, scope_of
from loadgen.runner.session import Session
from loadgen.search.hunt.hunter import Hunter
from loadgen.server.contact import IfBroken, ServerFailed
from loadgen.server.preflight import FailedAfterFirstAnswer, Proven, preflight, save_endpoint
from loadgen.store.fold import Fold
from loadgen.store.folder import remove_failures_but
from loadgen.workload.workloads import Workload

_PREFLIGHT_TRIES = 3  # a failure may have come by chance, and a whole preflight makes the lengths exact
_PREFLIGHT_S = 30.0  # it gets this long however little is left, so that a hunt that was killed near its end can close


async def hunt(workload: Workload, known: Known, session: Session) -> StopReason:
    recorder = session.recorder
    duration_s = session.settings.duration
    assert duration_s
    for each in known.findings:
        recorder.log(each)
    _remove_strays(recorder.fold)
    proven, failures = await _prove_in_time(session, workload, duration_s)
    job = replace(proven.job, check_content=session.job.check_content)
    before = known.dialect
    if known.findings and before and (before.api, before.model) != (job.dialect.api, job.dialect.model):
        recorder.warn(hunting.known_elsewhere(before))
    session.loaded.set()
    failed = [failure.solo.request for failure in failures if failure.solo]
    scope = scope_of(session.settings, job, proven.workload, failed)
    brief = brief_of(session, job, scope, failures)
    counts = Counts(recorder, duration_s)
    grounds = ServerGrounds(session, job, counts.add)
    try:
        with anyio.move_on_after(duration_s - recorder.now()):
            await Hunter(grounds, scope, HuntKeeper(session, grounds, scope, brief, counts), brief).hunt()
    finally:
        counts.flush()
    supervisor = session.supervisor
    if supervisor.state in ("down", "hung") and not supervisor.control.can_restart:
        raise hunting.lost_at_the_end()
    return StopReason.COMPLETED


async def _prove_in_time(session: Session, workload: Workload, duration_s: float) -> tuple[Proven, list[ServerFailed]]:
    """Silence here is no finding: a server may be loading its model."""
    with anyio.move_on_after(max(_PREFLIGHT_S, duration_s - session.recorder.now())):
        return await _prove(session, workload)
    raise hunting.no_time_for_preflight()


async def _prove(session: Session, workload: Workload) -> tuple[Proven, list[ServerFailed]]:
    """Also return the failures that preflight met. They are for the hunt to look into, if it can go on."""
    contact = session.contact(IfBroken.RECOVER if session.recorder.fold.hunt.has_begun else IfBroken.FAIL)
    # Canaries ask for logprobs, so they wait until the survey has shown that this does no harm.
    job = replace(session.job, check_content=False)
    failures: list[ServerFailed] = []
    while True:
        try:
            return await preflight(contact, job, workload), failures
        except ServerFailed as failure:
            failures.append(failure)
            answers = failure.aftermath.state == "recovered"
            if answers and len(failures) < _PREFLIGHT_TRIES:
                continue
            if not (isinstance(failure, FailedAfterFirstAnswer) and (answers or session.supervisor.may_restart)):
                raise
            save_endpoint(contact, *failure.so_far)
            return failure.so_far, failures


def _remove_strays(fold: Fold) -> None:
    """A kill can come between a folder and its line in the journal."""
    listed = [found.finding.folder for found in fold.hunt.findings.values()]
    listed += [suspected.unconfirmed.folder for suspected in fold.hunt.unconfirmed.values()]
    remove_failures_but(fold.folder, listed)
