"""`loadgen sweep`"""

import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from loadgen.commands.execute import with_signals
from loadgen.commands.ramp.command import RAMP
from loadgen.commands.sweep.cells import Sweeper
from loadgen.commands.sweep.grid import GridOptions
from loadgen.commands.sweep.plan import COMMANDS, Earlier, SweepPlan, plan_sweep, stored_settings
from loadgen.commands.sweep.summary import COMMAND_CHANGED, load_ramps, summarize_sweep
from loadgen.commands.sweep.view import end_notice, write_summary, write_sweep_reports
from loadgen.config.options import Groups
from loadgen.config.parse import inline_copies
from loadgen.errors import Inconclusive, StopReason, UsageError
from loadgen.load.machine import run_loop
from loadgen.load.pool import check_ray
from loadgen.model.run import Run
from loadgen.model.sweep import NAME, StoredSweep, SweepSummary
from loadgen.report import notify
from loadgen.report.files import write_reports
from loadgen.report.progress import Progress
from loadgen.session.notify import not_posted
from loadgen.session.session import SignalRelay, end_for
from loadgen.session.start import already_finished
from loadgen.store.folder import REPORT, disk_error, is_new, new_folder, scrubbed, write_atomically
from loadgen.store.state import load_state
from loadgen.store.sweep import is_going, locked, read_sweep, remove_sweep, save_sweep
from loadgen.version import __version__

# The life of a sweep: its folder, and a summary however it ends.


def run_sweep(plan: SweepPlan, view: Callable[[], Progress], said: Sequence[str], relay: SignalRelay) -> SweepSummary:
    """`view` gives a new one for each cell. A sweep that is refused whole leaves nothing behind."""
    out = plan.settings.out
    makes_folder = is_new(out)
    folder = plan.earlier.folder if plan.earlier else new_folder(out, NAME, resumable=True)
    with locked(folder):
        stored = _taken_up(plan, folder) if plan.earlier else _begun(plan, folder)
        sweeper = Sweeper(plan, folder, stored, load_ramps(folder, stored, plan.ramp.command_report), view, relay)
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


def _begun(plan: SweepPlan, folder: Path) -> StoredSweep:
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


def _taken_up(plan: SweepPlan, folder: Path) -> StoredSweep:
    """Read again, now that nobody else is writing."""
    stored = read_sweep(folder)
    settled = {number: unrun for number, unrun in stored.unrun.items() if unrun.status != "refused"}
    if stored.end and stored.end.stop_reason == StopReason.COMPLETED and settled == stored.unrun:
        raise already_finished(folder)
    stored.unrun = settled  # what was refused may have been mended since
    stored.end = None
    now = stored_settings(plan, folder)
    if any(now[name] != stored.run.settings.get(name) for name in COMMANDS):
        stored.warnings = list(dict.fromkeys([*stored.warnings, COMMAND_CHANGED]))
    return stored


def _put_back(plan: SweepPlan, earlier: Earlier) -> None:
    """A resume that is refused leaves the sweep as it was."""
    folder, stored = earlier
    with suppress(Inconclusive):
        save_sweep(folder, stored)
    write_summary(folder, summarize_sweep(folder, stored, load_ramps(folder, stored, plan.ramp.command_report)))


def _finish(plan: SweepPlan, sweeper: Sweeper) -> SweepSummary:
    settings = plan.settings
    with suppress(Inconclusive):  # the summary says that the disk is full
        sweeper.save()
    if settings.notify:
        content = end_notice(sweeper.summary())
        if problem := run_loop(partial(notify.post, settings.notify, content, settings.proxy)):
            sweeper.warn(not_posted(content["event"], problem.text))
            with suppress(Inconclusive):
                sweeper.save()
    return write_sweep_reports(sweeper.folder, sweeper.stored, sweeper.summary(), settings.junit)


# `loadgen sweep`


SWEEP_OPTIONS: Groups = (GridOptions, *RAMP.options)


def sweep(
    url: str, options: Mapping[str, object], view: Callable[[], Progress], notices: Sequence[str] = ()
) -> SweepSummary:
    plan = plan_sweep(RAMP, url, options)
    if plan.settings.ray:
        check_ray(plan.settings.ray)
    return with_signals(partial(run_sweep, plan, view, notices))


def report_sweep(folder: Path) -> SweepSummary:
    stored = read_sweep(folder)
    running = is_going(folder)
    ramps = load_ramps(folder, stored, RAMP.command_report)
    for ramp in ramps.values():
        if not running and not Path(ramp.run_dir, REPORT).exists():  # it was killed, and the sweep's page links to it
            write_reports(load_state(Path(ramp.run_dir)), RAMP.command_report)
    return write_sweep_reports(folder, stored, summarize_sweep(folder, stored, ramps, running))
