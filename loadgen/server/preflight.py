"""Before any load: prove that the request is valid and the idle server works, and learn how it counts."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from loadgen.model.endpoint import Endpoint
from loadgen.model.job import Job
from loadgen.protocols.table import protocol_named
from loadgen.report.words import activity, notices, stops
from loadgen.server import calibrate
from loadgen.server.agree import agree, limit_notices, model_notices, quest_for, stated_window
from loadgen.server.canaries import learn_canaries
from loadgen.server.contact import Contact, ServerFailed
from loadgen.server.discover import make_quest
from loadgen.server.examination import Examination, Lesson
from loadgen.server.forcing import Forcing, try_forcing
from loadgen.server.probe import Solo
from loadgen.server.spoilage import check_unspoilt
from loadgen.server.suitability import check_carries
from loadgen.store.files import scrubbed
from loadgen.workload import prompts
from loadgen.workload.workloads import BODY_COPY, BodyWorkload, Workload

_MODELS_KEPT = 200  # a gateway may list thousands
_NOTABLE_MARGIN = 0.02  # of the window
_MOST_LESSONS = 8  # a server has only a few limits to teach


class Proven(NamedTuple):
    job: Job
    workload: Workload


class FailedAfterFirstAnswer(ServerFailed):
    """The server answered a minimal request, and failed on a later one. A hunt goes on with what is known `so_far`."""

    def __init__(self, failure: ServerFailed, so_far: Proven) -> None:
        super().__init__(failure.job, failure.solo, failure.aftermath, failure.event)
        self.so_far = so_far


async def preflight(contact: Contact, job: Job, workload: Workload) -> Proven:
    job, workload, plain = await _meet(contact, job, workload)
    try:
        return await _learn(contact, job, workload, plain)
    except ServerFailed as failure:
        raise FailedAfterFirstAnswer(failure, Proven(failure.job, workload)) from None


async def _learn(contact: Contact, job: Job, workload: Workload, plain: Solo) -> Proven:
    contact.progress.doing(activity.SAMPLING)
    job, forced = await _negotiate(contact, job, plain)
    forcing = await try_forcing(contact, job, plain, forced)
    job, workload, full = await _examine(contact, job, workload, [plain, forced])
    # Lengths are judged only once the workload's own samples have shown that they are honoured.
    honoured = full and forcing is not Forcing.IGNORED
    job = job.calibrated(replace(job.calibration, honours_length=honoured, may_stop_early=forcing is Forcing.UNSEEN))
    if not isinstance(workload, BodyWorkload):
        for notice in _length_notices(job):
            contact.recorder.warn(notice)
    save_endpoint(contact, job, workload)
    contact.progress.note(activity.testing(job.endpoint))
    return Proven(job, workload)


async def rejoin(contact: Contact, job: Job, known: Endpoint) -> tuple[Job, int | None]:
    """For requests that an earlier run has proved: find the server, and send only the control.

    Also gives the window that the server tells now.
    """
    quest = make_quest(contact.settings, [known.dialect.api], known.dialect.model)
    found = await contact.discover(job, quest)
    now = found.dialect
    keeps_route = protocol_named(now.api).root_is_route and quest.address.route.root is None
    root = known.dialect.root if keeps_route else now.root
    dialect = replace(known.dialect, model=now.model, root=root, server=now.server, version=now.version)
    dialect = replace(dialect, api=quest.api or dialect.api, tensors=now.tensors)  # it may be Triton's other port
    job = replace(job, endpoint=replace(known, dialect=dialect))
    await contact.control(job, found, quest, adapt=False)
    if found.loads_late:
        found = await contact.discover(job, quest)
    job = await learn_canaries(contact, job)
    recorder = contact.recorder
    recorder.save_run(replace(recorder.fold.run, dialect=dialect, calibration=known.calibration))
    return job, found.window


async def _meet(contact: Contact, job: Job, workload: Workload) -> tuple[Job, Workload, Solo]:
    quest = quest_for(contact.settings, workload)
    found = await contact.discover(job, quest)
    endpoint, workload = agree(contact.settings, quest, found, workload)
    if not found.loads_late:
        workload.check_fit(job.seed, endpoint.calibration)
    job, plain = await contact.control(replace(job, endpoint=endpoint), found, quest)
    check_carries(job.dialect, workload)  # only now is a base model known to have no chat
    job = job.speaking(protocol_named(job.dialect.api).having_read(job.dialect, plain.answer))
    if isinstance(workload, BodyWorkload) and job.dialect.framing:  # only its answer shows whether the route streams
        workload = workload.but(stream=job.dialect.stream)
    if found.loads_late:
        found = await contact.discover(job, quest)
        if found.window and not stated_window(contact.settings, workload):
            job = job.calibrated(replace(job.calibration, window=found.window, window_known=True))
    for notice in (*limit_notices(contact.settings, found, workload), *model_notices(found), *workload.notices):
        contact.recorder.warn(notice)
    return job, workload, plain


async def _negotiate(contact: Contact, job: Job, plain: Solo) -> tuple[Job, Solo]:
    """Switch on the usage and length-forcing fields that the server takes. Also gives the answer with them on."""
    answer = plain
    for dialect in protocol_named(job.dialect.api).richer(job.dialect):
        richer = job.speaking(dialect)
        control = partial(contact.supervisor.prober.control, richer, calibrate.CONTROL_TOKENS, True)
        tried = await contact.send(richer, control)
        if tried.record.outcome == "server_error" and (await contact.send(richer, control)).ok:
            await contact.fail(richer, "control", tried)  # so it was not the fields that it failed on
        if calibrate.settles(dialect, tried):
            job = richer
            answer = tried
            break
    if not answer.ok:
        await contact.fail(job, "control", answer)
    return job.calibrated(calibrate.with_idle_times(job.calibration, answer)), answer


async def _examine(contact: Contact, job: Job, workload: Workload, controls: list[Solo]) -> tuple[Job, Workload, bool]:
    """Begins again with each limit that the server shows. Also gives whether every forced answer was full."""
    for _ in range(_MOST_LESSONS):
        job = job.calibrated(replace(job.calibration, margin=max(job.calibration.margin, job.dialect.least_limit)))
        workload.check_fit(job.seed, job.calibration)
        examination = Examination(contact, job, workload, controls)
        try:
            await examination.measure()
            save_endpoint(contact, examination.job, workload)  # a sample may kill the server, and must then be replayed
            full = await examination.try_samples()
            examined = await learn_canaries(contact, examination.job)
            await check_unspoilt(contact, examined, controls)
            await examination.prove(contact.supervisor.prober.control(examined), may_be_refused=False)
            return examined, examination.workload, full
        except Lesson as lesson:
            job = lesson.job
            if lesson.notice:
                contact.recorder.warn(lesson.notice)
    raise stops.limits_keep_changing()


def _length_notices(job: Job) -> Iterator[str]:
    calibration = job.calibration
    if not calibration.window_known:
        yield notices.window_assumed(calibration.window)
    if calibration.max_prompt and calibration.max_prompt < calibration.window - 1:
        yield notices.prompts_capped(calibration.max_prompt)
    if calibration.margin > max(job.dialect.least_limit, _NOTABLE_MARGIN * calibration.window):
        yield notices.edge_kept_clear(calibration.margin)
    if job.dialect.least_limit:
        yield notices.answers_raised(job.dialect.least_limit)
    if not calibration.honours_length and protocol_named(job.dialect.api).limit_fields:
        yield notices.LENGTHS_NOT_FORCED


def save_endpoint(contact: Contact, job: Job, workload: Workload) -> None:
    recorder = contact.recorder
    if isinstance(workload, BodyWorkload):
        recorder.save_file(BODY_COPY, scrubbed(workload.request.body or b"", job.target.secrets))
    for name, content in workload.copies().items():
        recorder.save_file(name, scrubbed(content, job.target.secrets))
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
