"""Before any load: prove that the request is valid and the idle server works, and learn how it counts."""

from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.model.endpoint import Endpoint
from loadgen.model.job import Job
from loadgen.model.record import SILENT
from loadgen.model.request import Request
from loadgen.protocols.lengths import falls_short
from loadgen.protocols.table import protocol_named
from loadgen.report.words import activity, notices
from loadgen.server import calibrate
from loadgen.server.agree import agree, limit_notices, model_notices, quest_for
from loadgen.server.canaries import learn_canaries
from loadgen.server.contact import Contact
from loadgen.server.discover import make_quest
from loadgen.server.mistakes import check_sample
from loadgen.server.probe import Solo
from loadgen.store.files import scrubbed
from loadgen.workload import prompts
from loadgen.workload.workloads import BODY_COPY, BodyWorkload, Workload

_MODELS_KEPT = 200  # a gateway may list thousands
# A prompt that the server counts further off than this is worth a notice.
_MISCOUNT_SHARE = 0.03
_MISCOUNT_TOKENS = 4


class Proven(NamedTuple):
    job: Job
    workload: Workload


async def preflight(contact: Contact, job: Job, workload: Workload) -> Proven:
    job, workload, plain = await _meet(contact, job, workload)
    contact.progress.doing(activity.SAMPLING)
    job, forced = await _negotiate(contact, job, plain)
    job = await _measure(contact, job, workload, forced)
    _save(contact, job, workload)  # a sample may kill the server, and the run must then be one to replay
    job, workload, full = await _try_samples(contact, job, workload)
    job = await learn_canaries(contact, job)
    closing = await contact.send(job, partial(contact.supervisor.prober.control, job))
    if not closing.ok:
        await contact.fail(job, "sample", closing)
    # Lengths are judged only once the workload's own samples have shown that they are honoured.
    honoured = full and calibrate.honours_length(job.dialect, plain, forced)
    job = job.calibrated(replace(job.calibration, honours_length=honoured))
    if not honoured and not isinstance(workload, BodyWorkload):
        contact.recorder.warn(notices.LENGTHS_NOT_FORCED)
    _save(contact, job, workload)
    contact.progress.note(activity.testing(job.endpoint))
    return Proven(job, workload)


async def rejoin(contact: Contact, job: Job, known: Endpoint) -> tuple[Job, int | None]:
    """For requests that an earlier run has proved: find the server, and send only the control.

    Also gives the window that the server tells now.
    """
    quest = make_quest(contact.settings, known.dialect.api, known.dialect.model)
    found = await contact.discover(job, quest)
    now = found.dialect
    dialect = replace(known.dialect, model=now.model, root=now.root, server=now.server, version=now.version)
    job = replace(job, endpoint=replace(known, dialect=dialect))
    await contact.control(job, found, quest, adapt=False)
    job = await learn_canaries(contact, job)
    recorder = contact.recorder
    recorder.save_run(replace(recorder.fold.run, dialect=dialect, calibration=known.calibration))
    return job, found.window


async def _meet(contact: Contact, job: Job, workload: Workload) -> tuple[Job, Workload, Solo]:
    quest = quest_for(contact.settings, workload)
    found = await contact.discover(job, quest)
    endpoint, workload = agree(contact.settings, quest, found, workload)
    for notice in limit_notices(contact.settings, found, workload):
        contact.recorder.warn(notice)
    workload.check_fit(job.seed, endpoint.calibration)
    job, plain = await contact.control(replace(job, endpoint=endpoint), found, quest)
    for notice in (*model_notices(found), *workload.notices):
        contact.recorder.warn(notice)
    return job, workload, plain


async def _negotiate(contact: Contact, job: Job, plain: Solo) -> tuple[Job, Solo]:
    """Switch on the usage and length-forcing fields that the server takes. Also gives the answer with them on."""
    answer = plain
    for dialect in protocol_named(job.dialect.api).richer(job.dialect):
        richer = job.speaking(dialect)
        tried = await _send(contact, richer, contact.supervisor.prober.control(richer, calibrate.CONTROL_TOKENS, True))
        if calibrate.settles(dialect, tried):
            job = richer
            answer = tried
            break
    if not answer.ok:
        await contact.fail(job, "control", answer)
    return job.calibrated(calibrate.with_idle_times(job.calibration, answer)), answer


async def _measure(contact: Contact, job: Job, workload: Workload, control: Solo) -> Job:
    if isinstance(workload, BodyWorkload) or not control.record.counted_by_server:
        return job
    lengths = [sample.input_tokens for sample in workload.samples(job.seed, job.endpoint)]
    if not lengths:
        return job
    ruler = await _prove(contact, job, contact.supervisor.prober.ruler(job, max(lengths)))
    return job.calibrated(calibrate.with_counts(job.calibration, control, ruler))


async def _try_samples(contact: Contact, job: Job, workload: Workload) -> tuple[Job, Workload, bool]:
    """Also gives whether every forced answer was full."""
    full = True
    for sample in workload.samples(job.seed, job.endpoint):
        request, record, *_ = await _prove(contact, job, sample)
        counted = record.input_tokens or request.input_tokens
        if isinstance(workload, BodyWorkload):
            workload = workload.but(input_tokens=counted)
        elif abs(counted - request.input_tokens) > _MISCOUNT_SHARE * request.input_tokens + _MISCOUNT_TOKENS:
            contact.recorder.warn(notices.miscounted(request.input_tokens, counted))
        if request.forced and falls_short(record.output_tokens or 0, request.answer_tokens, record.counted_by_server):
            full = False
    return job, workload, full


async def _send(contact: Contact, job: Job, request: Request) -> Solo:
    return await contact.send(job, lambda: request)


async def _prove(contact: Contact, job: Job, request: Request) -> Solo:
    """A request that is refused by a server which stays well is the user's to mend."""
    solo = await _send(contact, job, request)
    if solo.ok:
        return solo
    probe = await contact.supervisor.probe(job)
    if probe.state == "recovered":
        if solo.record.outcome not in SILENT and (await _send(contact, job, request)).ok:
            await contact.fail(job, "sample", solo, "chance", probe)
        check_sample(solo)
    await contact.fail(job, "sample", solo, "request", probe)


def _save(contact: Contact, job: Job, workload: Workload) -> None:
    recorder = contact.recorder
    if isinstance(workload, BodyWorkload):
        recorder.save_file(BODY_COPY, scrubbed(workload.request.body or b"", job.target.secrets))
    least = prompts.tokens_for(prompts.MIN_WORDS, job.calibration)
    if workload.shortest_prompt(job.calibration.window) < least:
        recorder.warn(notices.prompts_raised(least))
    run = replace(
        recorder.fold.run,
        workload=workload.stored(recorder.fold.folder),
        dialect=job.dialect,
        calibration=job.calibration,
        models=list(job.endpoint.models[:_MODELS_KEPT]),
    )
    recorder.save_run(run)
