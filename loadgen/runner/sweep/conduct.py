"""The life of a sweep: its folder, and a summary however it ends."""

import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from loadgen.errors import Inconclusive, StopReason, UsageError
from loadgen.load.machine import run_loop
from loadgen.model.run import Run
from loadgen.model.sweep import NAME, StoredSweep, SweepSummary
from loadgen.report import notify
from loadgen.report.progress import Progress
from loadgen.report.sweep import words
from loadgen.report.sweep.exports import end_notice
from loadgen.report.sweep.files import write_summary, write_sweep_reports
from loadgen.report.sweep.summary import load_ramps, summarize_sweep
from loadgen.report.words import notices, refusals
from loadgen.runner.session import end_for
from loadgen.runner.signals import Relay
from loadgen.runner.sweep.plan import COMMANDS, Earlier, Plan, stored_settings
from loadgen.runner.sweep.sweeper import Sweeper
from loadgen.settings.stored import inline_copies
from loadgen.store.files import disk_error, scrubbed, write_atomically
from loadgen.store.folder import is_new, new_folder
from loadgen.store.sweep import locked, read_sweep, remove_sweep, save_sweep
from loadgen.version import __version__


def conduct_sweep(plan: Plan, view: Callable[[], Progress], said: Sequence[str], relay: Relay) -> SweepSummary:
    """`view` gives a new one for each cell. A sweep that is refused whole leaves nothing behind."""
    out = plan.settings.out
    makes_folder = is_new(out)
    folder = plan.earlier.folder if plan.earlier else new_folder(out, NAME, resumable=True)
    with locked(folder):
        stored = _taken_up(plan, folder) if plan.earlier else _begun(plan, folder)
        sweeper = Sweeper(plan, folder, stored, load_ramps(folder, stored, plan.ramp.story), view, relay)
        for notice in said:
            sweeper.warn(notice)
        try:
            stored.end = sweeper.run()
        except Inconclusive as stop:
            stored.end = end_for(stop)
        except UsageError:
            if plan.earlier:
                _put_back(plan, plan.earlier)
            else:
                remove_sweep(folder, inline_copies(plan.settings), makes_folder)
            raise
        return _finish(plan, sweeper)


def _begun(plan: Plan, folder: Path) -> StoredSweep:
    try:
        for name, content in inline_copies(plan.settings).items():
            write_atomically(folder / name, scrubbed(content, plan.secrets))
    except OSError as error:
        raise disk_error(error, folder) from None
    settings = stored_settings(plan, folder)
    run = Run(
        command=NAME,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        seed=plan.seed,
        versions={"loadgen": __version__, "python": platform.python_version(), "system": platform.system()},
        settings=settings,
        given=plan.settings.given(*settings),
    )
    return StoredSweep(run=run, grid=plan.grid)


def _taken_up(plan: Plan, folder: Path) -> StoredSweep:
    """Read again, now that nobody else is writing."""
    stored = read_sweep(folder)
    settled = {number: unrun for number, unrun in stored.unrun.items() if unrun.status != "refused"}
    if stored.end and stored.end.stop_reason == StopReason.COMPLETED and settled == stored.unrun:
        raise refusals.already_finished(folder)
    stored.unrun = settled  # what was refused may have been mended since
    stored.end = None
    now = stored_settings(plan, folder)
    if any(now[name] != stored.run.settings.get(name) for name in COMMANDS):
        stored.warnings = list(dict.fromkeys([*stored.warnings, words.COMMAND_CHANGED]))
    return stored


def _put_back(plan: Plan, earlier: Earlier) -> None:
    """A resume that is refused leaves the sweep as it was."""
    folder, stored = earlier
    with suppress(Inconclusive):
        save_sweep(folder, stored)
    write_summary(folder, summarize_sweep(folder, stored, load_ramps(folder, stored, plan.ramp.story)))


def _finish(plan: Plan, sweeper: Sweeper) -> SweepSummary:
    settings = plan.settings
    with suppress(Inconclusive):  # the summary says that the disk is full
        sweeper.save()
    if settings.notify:
        content = end_notice(sweeper.summary())
        if problem := run_loop(partial(notify.post, settings.notify, content, settings.proxy)):
            sweeper.warn(notices.not_posted(content["event"], problem.text))
            with suppress(Inconclusive):
                sweeper.save()
    return write_sweep_reports(sweeper.folder, sweeper.stored, sweeper.summary(), settings.junit)
