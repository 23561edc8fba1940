"""The commands that only read: report, compare and profiles."""

import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from loadgen import api
from loadgen.cli.output import print_json
from loadgen.errors import UsageError
from loadgen.experiments.plan import check_fit, make_plan
from loadgen.model import Calibration
from loadgen.report import exports, preview, tables
from loadgen.results import journal
from loadgen.results.comparison import compare_runs
from loadgen.results.fold import load_fold
from loadgen.settings import make_settings
from loadgen.workload.profile import json_schema
from loadgen.workload.profile_file import builtin_profiles, load_profile
from loadgen.workload.textfile import open_text


class Format(StrEnum):
    text = "text"
    markdown = "markdown"
    csv = "csv"
    json = "json"


def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder. It may be unfinished, or still going.")],
    form: Annotated[Format, typer.Option("--format", help="What to print.")] = Format.text,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Only the verdict.")] = False,
) -> None:
    """Rebuild the summary and report.html from whatever is on disk."""
    summary = api.read_run(run)
    if as_json or form is Format.json:
        print_json(summary)
    elif form is not Format.text:
        print((exports.as_markdown if form is Format.markdown else exports.as_csv)(summary), end="")
    else:
        from loadgen.report import terminal

        console = terminal.console_for(sys.stdout)
        if quiet:
            return terminal.print_verdict(console, summary)
        if summary["command"] != "shrink":
            terminal.print_table(console, tables.trials_table(summary))
        if len(summary["kinds"]) > 1:
            console.print()
            terminal.print_table(console, tables.kinds_table(summary))
        terminal.print_summary(console, summary, summary["warnings"])


def compare(
    before: Annotated[Path, typer.Argument(metavar="BEFORE", help="The earlier run's folder.")],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="The later run's folder.")],
    tolerance: Annotated[str, typer.Option(metavar="PERCENT", help="How much worse is still fine.")] = "10%",
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="For the page. Default: a dated folder under runs/.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The comparison on stdout, and nothing else.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Only the verdict.")] = False,
) -> None:
    """Show two runs side by side. Exits 1 on a regression."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)(%?)", tolerance.strip())
    if not found or (not found[2] and float(found[1]) > 1):
        raise UsageError(f"--tolerance: {tolerance!r} is not a share; write it like 10% or 0.1.")
    folds = load_fold(before), load_fold(after)
    comparison = compare_runs(*folds, float(found[1]) / (100 if found[2] else 1))
    try:
        from loadgen.report.html import comparison_page

        page, folder = comparison_page(*folds, comparison), journal.new_folder(out, "compare")
        journal.write_atomically(folder / "report.html", page)
        comparison["report"] = str(folder / "report.html")
        journal.write_json(folder / "comparison.json", comparison)
    except Exception as error:
        if out and isinstance(error, UsageError):
            raise
        comparison["warnings"].append(f"The page could not be written: {error}")
    if as_json:
        print_json(comparison)
    else:
        from loadgen.report import terminal

        (terminal.print_verdict if quiet else terminal.print_comparison)(terminal.console_for(sys.stdout), comparison)
    raise typer.Exit(comparison["exit_code"])


def profiles(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME|FILE]", help="A profile or a data file to preview.")
    ] = None,
    context_window: Annotated[
        str | None, typer.Option(metavar="N", help="Preview for this window. Default: 8192.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Draw the sample with this seed.")] = 0,
    skip_bad_rows: Annotated[bool, typer.Option("--skip-bad-rows", help="Skip and count unreadable rows.")] = False,
    as_yaml: Annotated[
        bool, typer.Option("--yaml", help="Print a built-in profile's file, to start your own.")
    ] = False,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema of profiles, for editors.")] = False,
) -> None:
    """List the built-in profiles, or show what a profile or a data file would send."""
    builtin = builtin_profiles()
    if schema:
        return print_json(json_schema())
    if as_yaml:
        if name not in builtin:
            raise UsageError("--yaml needs a built-in profile.", f"Built in: {', '.join(builtin)}.")
        return print(builtin[name].read_text(), end="")
    if not name:
        from loadgen.report import terminal

        rows = [[key, load_profile(key).description] for key in builtin]
        return terminal.print_table(terminal.console_for(sys.stdout), tables.Table("", ["name", "looks for"], rows))
    options = {
        "profile" if _is_profile(name) else "data": name,
        "context_window": context_window,
        "skip_bad_rows": skip_bad_rows,
    }
    plan = make_plan(make_settings("run", "", options))
    plan.once = True
    window = (plan.profile and plan.profile.context_window) or plan.settings.context_window
    workload = plan.workload(seed, Calibration(window=window or 8192, window_known=bool(window)))
    check_fit(workload)
    lines = preview.describe_profile(plan.profile) if plan.profile else []
    print("\n".join([*lines, *preview.describe_sample(workload, window or 8192), *plan.notices]))


def _is_profile(name: str) -> bool:
    path = Path(name).expanduser()
    if name in builtin_profiles() or not path.is_file() or path.suffix.lower() in (".yaml", ".yml"):
        return True
    with open_text(path) as file:
        return bool(
            re.search(r'(?m)(^[ \t]*requests|^\s*\{?\s*"requests"|", *"requests")\s*:\s*($|\[|#)', file.read(1 << 16))
        )
