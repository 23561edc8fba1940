"""The life of one run: its folder, its signals, and a summary however it ends."""

import os
import platform
import re
import secrets
import shutil
import signal
import threading
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import anyio
from anyio.abc import TaskStatus

from loadgen.errors import Inconclusive, UsageError
from loadgen.experiments import watch
from loadgen.experiments.contact import ServerFailed
from loadgen.experiments.recorder import Recorder
from loadgen.experiments.rig import Rig
from loadgen.model import FORMAT, Calibration, Dialect, Job, Json, Timeouts
from loadgen.net.client import tls_context
from loadgen.net.url import parse_url
from loadgen.report.files import write_reports
from loadgen.report.notify import notify
from loadgen.report.progress import Progress
from loadgen.results import journal
from loadgen.results.fold import Fold, load_fold
from loadgen.results.summary import summarize
from loadgen.server.access import make_target
from loadgen.settings import COMMANDS, Settings
from loadgen.text import REDACTED, Redactor
from loadgen.version import __version__

Experiment = Callable[[Rig], Awaitable[str]]  # returns the stop reason


async def conduct(settings: Settings, experiment: Experiment, progress: Progress) -> Json:
    """Returns the summary. Only a `UsageError` is raised, and then no run is left behind."""
    job = _job(settings)
    redact = Redactor(job.target.secrets)
    is_new = not settings.resume and not (settings.out and Path(settings.out).expanduser().exists())
    recorder = _resume(settings, redact) if settings.resume else _begin(settings, job, redact)
    job.origin, job.seed = recorder.origin, recorder.fold.run["seed"]
    rig = Rig(settings, job, recorder, progress)
    try:
        async with anyio.create_task_group() as group:
            await group.start(_catch_signals, rig)
            try:
                return await _finish(rig, await _perform(rig, experiment))
            except UsageError as error:
                refusal = UsageError(redact(error.message), redact(error.hint))
            finally:
                group.cancel_scope.cancel()
    finally:
        recorder.journal.close()
    if not rig.fold.trials and not settings.resume:
        _remove(rig.fold.folder, is_new)
    raise refusal


async def _perform(rig: Rig, experiment: Experiment) -> Json:
    """The fields of the end event."""
    end: Json = {}
    try:
        with rig.scope:
            rig.save_run()
            async with anyio.create_task_group() as group:
                for task in (
                    watch.keep_view,
                    watch.keep_summary,
                    watch.keep_budget,
                    watch.keep_metrics,
                    watch.announce_failure,
                ):
                    group.start_soon(task, rig)
                end = {"stop_reason": await experiment(rig)}
                group.cancel_scope.cancel()
    except Exception as raised:
        error = raised
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, UsageError):
            raise error from None
        end = _ending(rig, error)
    finally:
        rig.progress.doing("finishing")
        rig.http.close_idle()
        await rig.crew.close()
        await rig.control.close()
        if problem := rig.evidence.close():
            rig.give_up(journal.disk_error(problem, rig.fold.folder))
    full = rig.halted and rig.halted["stop_reason"] == "disk_full"
    return (rig.halted if full else end or rig.halted) or {}


def _ending(rig: Rig, error: Exception) -> Json:
    redact = rig.recorder.redact
    if isinstance(error, ServerFailed):
        return {"stop_reason": "preflight_failed"}
    if isinstance(error, Inconclusive):
        return {"stop_reason": error.reason, "message": redact(error.message), "hint": error.hint}
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in (12, 23, 24)):
        hint = "Raise the limits on memory and open files (ulimit -Hn)."
        return {"stop_reason": "client_error", "message": f"The client was the limit: {error!r}", "hint": hint}
    path = rig.fold.folder / "crash.txt"
    with suppress(OSError):
        path.write_text(redact("".join(traceback.format_exception(error))), errors="replace")
    message = redact(f"A bug in loadgen stopped the run: {error!r}")
    return {"stop_reason": "internal_error", "message": message, "hint": f"Please report it, with {path}."}


async def _finish(rig: Rig, end: Json) -> Json:
    rig.log("end", **end)
    if rig.halted and rig.halted["stop_reason"] == "disk_full" and end is not rig.halted:
        rig.log("end", **rig.halted)
    if url := rig.settings.notify:
        summary = summarize(rig.fold)
        for event in (*(["first_failure"] if summary["failure"] and not rig.announced else []), "end"):
            if problem := await notify(url, event, summary, rig.settings.proxy):
                rig.warn(problem)
    return write_reports(rig.fold, junit=rig.settings.junit)


async def _catch_signals(rig: Rig, task_status: TaskStatus[None]) -> None:
    if threading.current_thread() is not threading.main_thread():
        return task_status.started()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = [signal.getsignal(number) for number in numbers]
    try:
        with anyio.open_signal_receiver(*numbers) as received:
            task_status.started()
            async for number in received:
                if number != signal.SIGHUP:  # a closed terminal does not end the run
                    rig.halt("interrupted", signal=int(number))
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler or signal.SIG_DFL)


def _job(settings: Settings) -> Job:
    target = make_target(settings, parse_url(settings.url))
    if settings.cacert:
        tls_context(target)  # a bad file is refused before a folder is made
    limits = {"stall": "stall_timeout", "first_token": "first_token_timeout", "total": "timeout"}
    timeouts = Timeouts(
        stall=settings.stall_timeout,
        first_token=settings.first_token_timeout,
        total=settings.timeout,
        defaults=frozenset(limit for limit, name in limits.items() if not settings.given(name)),
    )
    check_content = settings.command == "soak" if settings.check_content is None else settings.check_content
    return Job(
        target=target, dialect=Dialect(), calibration=Calibration(), timeouts=timeouts, check_content=check_content
    )


def _begin(settings: Settings, job: Job, redact: Redactor) -> Recorder:
    names = {"url", "source", *(name for group in COMMANDS[settings.command] for name in group.model_fields)}
    stored = redact.deep(settings.model_dump(mode="json", include=names))
    stored |= {name: REDACTED for name in ("api_key", "notify") if stored[name]}
    stored["header"] = [f"{line.partition(':')[0]}: {REDACTED}" for line in settings.header]
    for name in ("url", "proxy", "metrics_url"):
        stored[name] = stored[name] and re.sub(
            r"^(\w+://)?[^/?]*@", lambda found: found[1] or "", stored[name].strip(" '\"")
        )
    run = {
        "format": FORMAT,
        "command": settings.command,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": secrets.randbits(32) if settings.seed is None else settings.seed,
        "versions": {"loadgen": __version__, "python": platform.python_version(), "system": platform.system()},
        "settings": stored,
        "given": [name for name in stored if settings.given(name)],
        "check_content": job.check_content,
    }
    folder = journal.new_folder(settings.out, settings.command)
    return Recorder(journal.Journal(folder), Fold(run, folder), redact)


def _resume(settings: Settings, redact: Redactor) -> Recorder:
    folder = journal.find_run(Path(settings.resume or "").expanduser())
    last_write = max(os.path.getmtime(path) for path in folder.glob("*.json*") if path.name != journal.SUMMARY)
    writer = journal.Journal(folder)  # first, so that nobody else is writing while it is read
    recorder = Recorder(writer, load_fold(folder), redact)
    # The only use of the wall clock. The gap is reported, and is part of no measurement.
    recorder.log("resume", gap_s=round(max(0.0, datetime.now(UTC).timestamp() - last_write), 1))
    return recorder


def _remove(folder: Path, whole: bool) -> None:
    """So that the mended command can use the same --out."""
    for name in (journal.RUN, journal.REQUESTS, journal.EVENTS, journal.SUMMARY):
        (folder / name).unlink(missing_ok=True)
    if whole:
        shutil.rmtree(folder, ignore_errors=True)
