"""A hunt, from preflight to the end of its time."""

import anyio
from msgspec.structs import replace

from loadgen.errors import StopReason
from loadgen.model.events import Rechecked
from loadgen.runner.hunt.counts import Counts
from loadgen.runner.hunt.grounds import ServerGrounds
from loadgen.runner.hunt.keeper import HuntKeeper
from loadgen.runner.hunt.start import brief_of, scope_of
from loadgen.runner.loading import prove
from loadgen.runner.session import Session
from loadgen.search.hunt.hunter import Hunter
from loadgen.server.contact import IfBroken
from loadgen.workload.workloads import Workload


async def hunt(workload: Workload, known: list[Rechecked], session: Session) -> StopReason:
    recorder = session.recorder
    duration_s = session.settings.duration
    assert duration_s
    if not recorder.fold.hunt.known:
        for each in known:
            recorder.log(each)
    contact = session.contact(IfBroken.MEND if recorder.fold.hunt.has_begun else IfBroken.FAIL)
    # Canaries ask for logprobs, so they wait until the survey has shown that this does no harm.
    proven = await prove(session, contact, replace(session.job, check_content=False), workload, endures=True)
    job = replace(proven.job, check_content=session.job.check_content)
    session.loaded.set()
    scope = scope_of(session.settings, job, proven.workload)
    brief = brief_of(session, job)
    counts = Counts(recorder, duration_s)
    grounds = ServerGrounds(session, job, counts.add_record)
    try:
        with anyio.move_on_after(duration_s - recorder.now()):
            await Hunter(grounds, scope, HuntKeeper(session, grounds, scope, brief, counts), brief).hunt()
    finally:
        counts.flush()
    return StopReason.COMPLETED
