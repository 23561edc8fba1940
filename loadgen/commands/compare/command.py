"""`loadgen compare`"""

import shlex
from collections.abc import Sequence
from numbers import Real
from pathlib import Path

from loadgen.commands.compare.summary import LoadedRun, compare_runs
from loadgen.commands.table import report_for
from loadgen.config.values import parse_tolerance
from loadgen.errors import LoadgenError, UsageError
from loadgen.model.comparison import Comparison
from loadgen.report.files import not_drawn
from loadgen.store.folder import REPORT, new_folder, write_atomically, write_json
from loadgen.store.state import load_state


def write_comparison(folder: Path, contenders: list[LoadedRun], comparison: Comparison) -> None:
    try:
        from loadgen.commands.compare.page import comparison_page

        write_atomically(folder / REPORT, comparison_page(contenders, comparison))
        comparison.report = str(folder / REPORT)
        write_json(folder / "comparison.json", comparison)
    except Exception as error:
        comparison.warnings.append(not_drawn(REPORT, error))


_NAME = "compare"


def compare(
    before: Path, after: Path, tolerance: float | str, out: str | None, draw: bool, more: Sequence[Path] = ()
) -> Comparison:
    """`before` is the baseline for `after` and for each of `more`."""
    try:
        share = parse_tolerance(tolerance)
    except ValueError as error:
        raise bad_tolerance(error) from None
    contenders = [_contender(path) for path in (before, after, *more)]
    comparison = compare_runs(contenders, share, _NAME)
    if not draw:
        return comparison
    try:
        write_comparison(new_folder(out, _NAME), contenders, comparison)
    except LoadgenError as error:  # the verdict needs no folder, unless the user asked for one
        if out and isinstance(error, UsageError):
            raise
        comparison.warnings.append(error.message)
    return comparison


def _contender(path: Path) -> LoadedRun:
    state = load_state(path)
    command_report = report_for(state)
    if not command_report.has_trials:
        raise hunts_do_not_compare(state.folder)
    return LoadedRun(state, command_report)


def is_tolerance(value: object) -> bool:
    """As against a run's folder."""
    if not isinstance(value, str):
        return isinstance(value, Real)
    try:
        parse_tolerance(value)
    except ValueError:
        return False
    return not Path(value).is_dir()


def bad_tolerance(error: ValueError) -> UsageError:
    return UsageError(f"--tolerance: {error}.")


def hunts_do_not_compare(folder: Path) -> UsageError:
    return UsageError(
        f"{folder} is a hunt, which has no levels or timings to compare.",
        f"To see which of its findings still show, run `loadgen hunt URL --known {shlex.quote(str(folder))}`.",
    )
