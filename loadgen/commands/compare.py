"""`loadgen compare`"""

from collections.abc import Sequence
from numbers import Real
from pathlib import Path

from loadgen.commands.table import story_of
from loadgen.errors import LoadgenError, UsageError
from loadgen.model.comparison import Comparison
from loadgen.report.comparison import Contender, compare_runs
from loadgen.report.files import write_comparison
from loadgen.report.words import refusals
from loadgen.settings.values import parse_tolerance
from loadgen.store.fold import load_fold
from loadgen.store.folder import new_folder

_NAME = "compare"


def compare(
    before: Path, after: Path, tolerance: float | str, out: str | None, draw: bool, more: Sequence[Path] = ()
) -> Comparison:
    """`before` is the baseline for `after` and for each of `more`."""
    try:
        share = parse_tolerance(tolerance)
    except ValueError as error:
        raise refusals.bad_tolerance(error) from None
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


def _contender(path: Path) -> Contender:
    fold = load_fold(path)
    story = story_of(fold)
    if not story.has_trials:
        raise refusals.hunts_do_not_compare(fold.folder)
    return Contender(fold, story)


def is_tolerance(value: object) -> bool:
    """As against a run's folder."""
    if not isinstance(value, str):
        return isinstance(value, Real)
    try:
        parse_tolerance(value)
    except ValueError:
        return False
    return not Path(value).is_dir()
