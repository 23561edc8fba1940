"""`loadgen compare` ranks stored runs, and says whether a later one is worse than the first."""

import shlex
from collections.abc import Sequence
from functools import partial
from numbers import Real
from pathlib import Path

from loadgen.commands.compare.summary import LoadedRun, compare_runs
from loadgen.commands.compare.view import comparison_document
from loadgen.commands.hunt.view import HuntReport
from loadgen.commands.table import report_for
from loadgen.config.values import parse_tolerance
from loadgen.errors import LoadgenError, UsageError
from loadgen.model.comparison import Comparison
from loadgen.report.document import Document
from loadgen.report.files import write_files
from loadgen.store.folder import new_folder
from loadgen.store.state import load_state

_NAME = "compare"


def compare(
    before: Path, after: Path, tolerance: float | str, out: str | None, draw: bool, more: Sequence[Path] = ()
) -> Comparison:
    comparison, _ = compare_folders([before, after, *more], tolerance, out, draw)
    return comparison


def compare_folders(
    folders: Sequence[Path], tolerance: float | str, out: str | None, draw: bool
) -> tuple[Comparison, Document]:
    """Compare each run with the first. With `draw`, also write comparison.json and the page."""
    try:
        share = parse_tolerance(tolerance)
    except ValueError as error:
        raise UsageError(f"--tolerance: {error}.") from None
    runs = list(map(_load, folders))
    comparison = compare_runs(runs, share, _NAME)
    if draw:
        try:
            folder = new_folder(out, _NAME)
            write_files(folder / "comparison.json", comparison, partial(comparison_document, runs, comparison, folder))
        except LoadgenError as error:  # the verdict needs no folder, unless the user asked for one
            if out and isinstance(error, UsageError):
                raise
            comparison.warnings.append(error.message)
    return comparison, comparison_document(runs, comparison)


def _load(folder: Path) -> LoadedRun:
    state = load_state(folder)
    command_report = report_for(state)
    if isinstance(command_report, HuntReport):
        known = shlex.quote(str(state.folder))
        raise UsageError(
            f"{state.folder} is a hunt, which has no levels or timings to compare.",
            f"To see which of its findings still reproduce, run `loadgen hunt URL --known {known}`.",
        )
    return LoadedRun(state, command_report)


def is_tolerance(value: object) -> bool:
    """Return True if a positional argument is a tolerance, and not the folder of a run."""
    if not isinstance(value, str):
        return isinstance(value, Real)
    try:
        parse_tolerance(value)
    except ValueError:
        return False
    return not Path(value).is_dir()
