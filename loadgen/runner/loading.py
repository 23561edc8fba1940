"""What the commands that send a workload share: preflight before it, and workers under it."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from loadgen.errors import StopReason
from loadgen.model.events import Workers
from loadgen.model.job import Job
from loadgen.model.request import Source
from loadgen.model.trial import Phase, Trial
from loadgen.report.words import activity, notices, refusals
from loadgen.runner.bench import ServerBench
from loadgen.runner.command import Experiment
from loadgen.runner.session import Session
from loadgen.runner.workloads import knowing_bodies
from loadgen.server.agree import quest_for
from loadgen.server.contact import Contact, IfBroken, ServerFailed
from loadgen.server.preflight import Proven, preflight
from loadgen.settings.options import AUTO, Settings
from loadgen.workload.workloads import DataWorkload, Workload

Routine = Callable[[Session, ServerBench, Source], Awaitable[StopReason]]  # a command's trials
_ENDURED_FAILURES = 2  # a third in a row is no chance


def from_scratch(
    settings: Settings, workload: Workload, routine: Routine, if_broken: IfBroken = IfBroken.FAIL, endures: bool = False
) -> Experiment:
    quest_for(settings, workload)  # refuses what cannot agree, before anything is made

    async def perform(session: Session) -> StopReason:
        proven = await _prove(session, session.contact(if_broken), session.job, workload, endures)
        return await under_load(session, proven.job, proven.workload, routine)

    return Experiment(knowing_bodies(settings, workload), perform)


async def _prove(session: Session, contact: Contact, job: Job, workload: Workload, endures: bool) -> Proven:
    """`endures`: a failure is recorded, and ends the run only if it repeats or the server stays down."""
    failures = _ENDURED_FAILURES if endures and session.settings.on_failure != "stop" else 0
    for _ in range(failures):
        try:
            return await preflight(contact, job, workload)
        except ServerFailed as failure:
            solo = failure.solo
            if not solo or failure.aftermath.state != "recovered":
                raise
            session.record_failure(failure)
            session.recorder.warn(notices.failed_by_chance(solo.record.said))
    return await preflight(contact, job, workload)


async def under_load(session: Session, job: Job, workload: Workload, routine: Routine) -> StopReason:
    settings = session.settings
    workers = None if settings.workers == AUTO else settings.workers
    if settings.ray or (workers or 1) > 1:
        session.progress.doing(activity.HIRING)
        await session.crew.hire(workers, settings.ray)
    bench = ServerBench(session, job, in_order=isinstance(workload, DataWorkload))
    try:
        return await routine(session, bench, workload.source(job.seed, job.endpoint))
    finally:
        _log_workers(session)
        if isinstance(workload, DataWorkload) and workload.ran_out(session.recorder.fold.position):
            session.recorder.warn(notices.FILE_REPEATED)


def _log_workers(session: Session) -> None:
    crew = session.crew
    if crew.links:
        offsets = [round(offset, 6) for offset in crew.offsets.values()]
        session.recorder.log(Workers(count=len(crew.links), clock_offsets_s=offsets, round_trip_s=crew.round_trip))


def asked_trial(settings: Settings, phase: Phase) -> Trial:
    """A recording sets its own pace."""
    closed_loop = not settings.rate and not phase.recorded
    return Trial(
        phase=phase,
        concurrency=(settings.concurrency or 1) if closed_loop else None,
        rate=settings.rate,
        arrivals=settings.arrivals,
        max_in_flight=settings.max_in_flight,
        requests=settings.requests,
        duration=settings.duration,
        grace=settings.grace,
    )


def with_extent(settings: Settings, workload: Workload) -> Workload:
    """With no end given, a file is sent once."""
    if settings.grace is not None and not settings.duration:
        raise refusals.grace_alone()
    if not isinstance(workload, DataWorkload) or settings.requests or settings.duration:
        return workload
    users = settings.concurrency or 1
    if workload.head.whole and workload.head.rows < users:
        raise refusals.too_few_rows(workload.head.rows, users)
    return replace(workload, once=True)


async def single(bench: ServerBench, trial: Trial, source: Source) -> StopReason:
    result = await bench.run(trial, source)
    return StopReason.SERVER_FAILING if result.end.stopped == StopReason.FAILURE else StopReason.COMPLETED
