"""`loadgen sweep`"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from loadgen.commands.execute import with_signals
from loadgen.commands.ramp import RAMP
from loadgen.load.links import check_ray
from loadgen.model.sweep import SweepSummary
from loadgen.report.files import write_reports
from loadgen.report.progress import Progress
from loadgen.report.sweep.files import write_sweep_reports
from loadgen.report.sweep.summary import load_ramps, summarize_sweep
from loadgen.runner.sweep.conduct import conduct_sweep
from loadgen.runner.sweep.plan import plan_sweep
from loadgen.settings.grid import GridOptions
from loadgen.settings.options import Groups
from loadgen.store.fold import load_fold
from loadgen.store.folder import REPORT
from loadgen.store.sweep import is_going, read_sweep

OPTIONS: Groups = (GridOptions, *RAMP.options)


def sweep(
    url: str, options: Mapping[str, object], view: Callable[[], Progress], notices: Sequence[str] = ()
) -> SweepSummary:
    plan = plan_sweep(RAMP, url, options)
    if plan.settings.ray:
        check_ray(plan.settings.ray)
    return with_signals(partial(conduct_sweep, plan, view, notices))


def report_sweep(folder: Path) -> SweepSummary:
    stored = read_sweep(folder)
    running = is_going(folder)
    ramps = load_ramps(folder, stored, RAMP.story)
    for ramp in ramps.values():
        if not running and not Path(ramp.run_dir, REPORT).exists():  # it was killed, and the sweep's page links to it
            write_reports(load_fold(Path(ramp.run_dir)), RAMP.story)
    return write_sweep_reports(folder, stored, summarize_sweep(folder, stored, ramps, running))
