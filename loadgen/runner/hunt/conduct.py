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
from loadgen.runner.loading import prove
from loadgen.runner.session import Session
from loadgen.search.hunt.hunter import Hunter
from loadgen.server.contact import IfBroken
from loadgen.server.preflight import Proven
from loadgen.store.fold import Fold
from loadgen.store.folder import remove_failures_but
from loadgen.workload.workloads import Workload

_PREFLIGHT_S = 30.0  # it gets this long however little is left, so that a hunt that was killed near its end can close


async def hunt(workload: Workload, known: Known, session: Session) -> StopReason:
    recorder = session.recorder
    duration_s = session.settings.duration
    assert duration_s
    for each in known.findings:
        recorder.log(each)
    _remove_strays(recorder.fold)
    proven = await _prove_in_time(session, workload, duration_s)
    job = replace(proven.job, check_content=session.job.check_content)
    before = known.dialect
    if known.findings and before and (before.api, before.model) != (job.dialect.api, job.dialect.model):
        recorder.warn(hunting.known_elsewhere(before))
    session.loaded.set()
    scope = scope_of(session.settings, job, proven.workload)
    brief = brief_of(session, job, scope)
    counts = Counts(recorder, duration_s)
    grounds = ServerGrounds(session, job, counts.add_record)
    try:
        with anyio.move_on_after(duration_s - recorder.now()):
            await Hunter(grounds, scope, HuntKeeper(session, grounds, scope, brief, counts), brief).hunt()
    finally:
        counts.flush()
    supervisor = session.supervisor
    if supervisor.state in ("down", "hung") and not supervisor.control.can_restart:
        raise hunting.lost_at_the_end()
    return StopReason.COMPLETED


async def _prove_in_time(session: Session, workload: Workload, duration_s: float) -> Proven:
    """Silence here is no finding: a server may be loading its model."""
    recorder = session.recorder
    contact = session.contact(IfBroken.MEND if recorder.fold.hunt.has_begun else IfBroken.FAIL)
    # Canaries ask for logprobs, so they wait until the survey has shown that this does no harm.
    job = replace(session.job, check_content=False)
    with anyio.move_on_after(max(_PREFLIGHT_S, duration_s - recorder.now())):
        return await prove(session, contact, job, workload, endures=True)
    raise hunting.no_time_for_preflight()


def _remove_strays(fold: Fold) -> None:
    """A kill can come between a folder and its line in the journal."""
    listed = [found.finding.folder for found in fold.hunt.findings.values()]
    listed += [suspected.unconfirmed.folder for suspected in fold.hunt.unconfirmed.values()]
    remove_failures_but(fold.folder, listed)
