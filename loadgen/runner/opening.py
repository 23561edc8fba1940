"""Open a session: in a new folder, or in that of the run that it resumes."""

import os
import platform
import secrets
from datetime import UTC, datetime
from pathlib import Path

import anyio

from loadgen.load.crew import Crew
from loadgen.masking import Redactor
from loadgen.model.endpoint import Dialect, Endpoint, Target
from loadgen.model.events import Resumed
from loadgen.model.job import Job, Timeouts
from loadgen.model.run import Run
from loadgen.net.client import Http, tls_context
from loadgen.protocols.table import DEFAULT
from loadgen.report.progress import Progress
from loadgen.runner.capture import Capture
from loadgen.runner.command import Command
from loadgen.runner.session import Halt, Session
from loadgen.server.access import make_target
from loadgen.server.supervisor import Supervisor
from loadgen.settings.options import Settings
from loadgen.settings.secrets import secrets_in_environment
from loadgen.settings.stored import to_stored
from loadgen.settings.thinking import think_time_of
from loadgen.store.fold import Fold, load_fold
from loadgen.store.folder import SUMMARY, find_run, new_folder
from loadgen.store.journal import Journal
from loadgen.store.recorder import Recorder
from loadgen.version import __version__

SEED_BITS = 32  # short enough to type
_TIMEOUT_OPTIONS = {"stall": "stall_timeout", "first_token": "first_token_timeout", "total": "timeout"}


def open_session(command: Command, settings: Settings, progress: Progress) -> Session:
    target = make_target(settings)
    if settings.cacert:
        tls_context(target)  # a bad file is refused before a folder is made
    http = Http(target)  # and so is what gRPC cannot do
    # With --ray the target leaves out the secrets of the environment, but the logs still need them masked.
    redact = Redactor([*target.secrets, *secrets_in_environment(settings)])
    halt = Halt()
    if settings.resume:
        folder = find_run(Path(settings.resume).expanduser())
        idle_s = _idle_time(folder)
        journal = Journal(folder)  # first, so that nobody else is writing while it is read
        recorder = Recorder(journal, load_fold(folder), redact, halt.give_up, progress.note)
        recorder.log(Resumed(gap_s=idle_s))
    else:
        folder = new_folder(settings.out, command.name, command.story.resumable)
        fold = Fold(_new_run(command, settings, folder, redact), folder)
        recorder = Recorder(Journal(folder), fold, redact, halt.give_up, progress.note)
    supervisor = Supervisor(settings, http, recorder, progress)
    return Session(
        settings=settings,
        story=command.story,
        job=_job(settings, target, recorder),
        recorder=recorder,
        progress=progress,
        supervisor=supervisor,
        capture=Capture(recorder, supervisor.control.log_tail),
        crew=Crew(),
        halt=halt,
        loaded=anyio.Event(),
    )


def _idle_time(folder: Path) -> float:
    """The only use of the wall clock. The gap is reported, and is part of no measurement."""
    last_write = max(os.path.getmtime(path) for path in folder.glob("*.json*") if path.name != SUMMARY)
    return round(max(0.0, datetime.now(UTC).timestamp() - last_write), 1)


def _new_run(command: Command, settings: Settings, folder: Path, redact: Redactor) -> Run:
    stored = to_stored(settings, command.options, folder, redact)
    return Run(
        command=command.name,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        seed=secrets.randbits(SEED_BITS) if settings.seed is None else settings.seed,
        versions={"loadgen": __version__, "python": platform.python_version(), "system": platform.system()},
        settings=stored,
        given=settings.given(*stored),
        checks=settings.check_content is not False,
        check_content=command.checks_content if settings.check_content is None else settings.check_content,
    )


def _job(settings: Settings, target: Target, recorder: Recorder) -> Job:
    timeouts = Timeouts(
        stall=settings.stall_timeout,
        first_token=settings.first_token_timeout,
        total=settings.timeout,
        defaults=frozenset(limit for limit, option in _TIMEOUT_OPTIONS.items() if not settings.given(option)),
    )
    run = recorder.fold.run
    return Job(
        target=target,
        endpoint=Endpoint(dialect=Dialect(api=DEFAULT.name)),
        timeouts=timeouts,
        seed=run.seed or 0,
        checks=run.checks is not False,
        check_content=run.check_content,
        think=think_time_of(settings.think_time),
        batch_reads=False if _limits_gaps(recorder.fold) else settings.batch_reads,
        origin=recorder.origin,
    )


def _limits_gaps(fold: Fold) -> bool:
    """A sample of the streams may miss the very ones that pause."""
    return any(slo.metric == "itl_ms" for slo in fold.rules.slos)
