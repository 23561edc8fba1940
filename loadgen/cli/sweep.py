"""Run a sweep or read one, and print its result."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial

from loadgen.cli.output import print_json, view
from loadgen.commands.sweep import sweep
from loadgen.model.sweep import SweepSummary
from loadgen.report.sweep.exports import as_csv, as_markdown

HELP = "Ramp each cell of a grid of workloads and server flags, and rank the configurations."


def perform(
    url: str, options: Mapping[str, object], source: object, as_json: bool, quiet: bool, notices: Sequence[str]
) -> SweepSummary:
    with redirect_stdout(sys.stderr):  # Ray prints there, and stdout is for the result
        summary = sweep(url, options, partial(view, quiet), notices)
    if as_json:
        print_json(summary)
    if not (as_json and quiet):
        _print_text(summary, quiet, to_stderr=as_json)
    return summary


def print_report(summary: SweepSummary, form: str, quiet: bool) -> None:
    if form == "json":
        print_json(summary)
    elif form == "markdown":
        print(as_markdown(summary), end="")
    elif form == "csv":
        print(as_csv(summary), end="")
    else:
        _print_text(summary, quiet, to_stderr=False)


def _print_text(summary: SweepSummary, quiet: bool, to_stderr: bool) -> None:
    from loadgen.report import terminal  # rich is slow to import
    from loadgen.report.sweep.terminal import print_sweep

    console = terminal.console_for(sys.stderr if to_stderr else sys.stdout)
    if quiet:
        terminal.print_verdict(console, summary)
    else:
        print_sweep(console, summary)
