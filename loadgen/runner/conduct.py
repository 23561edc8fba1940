"""The life of one run: its signals, and a summary however it ends."""

import errno
import traceback
from collections.abc import Sequence
from contextlib import suppress

import anyio
from msgspec.structs import replace

from loadgen.errors import Inconclusive, StopReason, UsageError
from loadgen.model.events import End
from loadgen.model.result import Undecided
from loadgen.model.summary import Summary
from loadgen.report.files import write_reports
from loadgen.report.progress import Progress
from loadgen.report.words import activity, reasons, stops
from loadgen.runner import watch
from loadgen.runner.announcer import Announcer
from loadgen.runner.command import Command, Experiment
from loadgen.runner.opening import open_session
from loadgen.runner.session import Session, end_for
from loadgen.runner.signals import Relay, catch_signals
from loadgen.server.contact import ServerFailed
from loadgen.settings.stored import inline_copies
from loadgen.store.files import disk_error, scrubbed
from loadgen.store.folder import EVENTS, INCIDENTS, REQUESTS, RUN, SERVER_LOG, SUMMARY, is_new, remove, remove_incident
from loadgen.store.recorder import Recorder

_OWN_LIMITS = (errno.ENOMEM, errno.ENFILE, errno.EMFILE)


async def conduct(
    command: Command,
    experiment: Experiment,
    progress: Progress,
    notices: Sequence[str] = (),
    relay: Relay | None = None,
) -> Summary:
    """Only a `UsageError` is raised, and then no run is left behind."""
    settings = experiment.settings
    makes_folder = is_new(settings.out)
    session = open_session(command, settings, progress)
    recorder = session.recorder
    try:
        async with anyio.create_task_group() as group:
            await group.start(catch_signals, session.halt, relay)
            for notice in (*notices, *(settings.pasted.notices if settings.pasted else ())):
                recorder.warn(notice)
            try:
                return await _to_its_end(session, experiment)
            except UsageError as error:
                refusal = type(error)(recorder.redact(error.message), recorder.redact(error.hint))
            finally:
                group.cancel_scope.cancel()
    finally:
        recorder.close()
    if not (recorder.fold.trials or recorder.fold.hunt.has_begun) and not settings.resume:
        _remove_run(recorder, makes_folder)
    raise refusal


def _remove_run(recorder: Recorder, made_folder: bool) -> None:
    """Leave --out as it was, so that the corrected command can use it again."""
    fold = recorder.fold
    for incident in fold.incidents:
        remove_incident(fold.folder / incident.folder)
    remove(fold.folder, [RUN, REQUESTS, EVENTS, SUMMARY, SERVER_LOG, *recorder.saved, INCIDENTS], made_folder)


async def _to_its_end(session: Session, experiment: Experiment) -> Summary:
    announcer = Announcer(session)
    try:
        end = await _perform(session, experiment, announcer)
    finally:
        await _clear_up(session)
    halt = session.halt
    if end and not halt.disk_full:
        _log_end(session, end)
    # Writing that very line may have filled the disk.
    if halt.end and (halt.disk_full or not end):
        _log_end(session, halt.end)
    await announcer.finish()
    return write_reports(session.recorder.fold, session.story, junit=session.settings.junit)


async def _perform(session: Session, experiment: Experiment, announcer: Announcer) -> End | None:
    """None if it was halted."""
    end = None
    try:
        with session.halt.scope:
            _save_start(session)
            async with anyio.create_task_group() as group:
                for task in (watch.keep_view, watch.keep_summary, watch.keep_budget, watch.keep_metrics):
                    group.start_soon(task, session)
                group.start_soon(announcer.watch)
                end = End(stop_reason=await experiment.perform(session))
                group.cancel_scope.cancel()
    except Exception as error:
        return _ending(session, _first_of(error))
    return end


def _save_start(session: Session) -> None:
    recorder = session.recorder
    for name, content in inline_copies(session.settings).items():
        recorder.save_file(name, scrubbed(content, session.job.target.secrets))
    recorder.save_run(recorder.fold.run)


def _first_of(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


def _ending(session: Session, error: Exception) -> End:
    match error:
        case UsageError():
            raise error from None
        case ServerFailed():
            session.record_failure(error)
            return End(stop_reason=StopReason.PREFLIGHT_FAILED)
        case Undecided():
            return end_for(reasons.as_stop(error.judgement))
        case Inconclusive():
            return end_for(error)
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _OWN_LIMITS):
        return end_for(stops.out_of_resources(error))
    trace = session.recorder.fold.folder / "crash.txt"
    with suppress(OSError):
        trace.write_text(session.recorder.redact("".join(traceback.format_exception(error))), errors="replace")
    return end_for(stops.internal_error(error, trace))


async def _clear_up(session: Session) -> None:
    session.progress.doing(activity.FINISHING)
    session.supervisor.http.close_idle()
    await session.crew.close()
    await session.supervisor.control.close()
    if problem := session.capture.close():
        session.halt.give_up(disk_error(problem, session.recorder.fold.folder))


def _log_end(session: Session, end: End) -> None:
    redact = session.recorder.redact
    session.recorder.log(replace(end, message=redact(end.message), hint=redact(end.hint)))
