"""Run a command with the right view, and print its result."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial

import msgspec

from loadgen.commands.execute import execute
from loadgen.commands.sweep.command import sweep
from loadgen.commands.sweep.view import as_csv, as_markdown
from loadgen.model.summary import Summary
from loadgen.model.sweep import SweepSummary
from loadgen.report.progress import Lines, Progress
from loadgen.session.session import Command

# Run a command with the right view, and print its result.


def print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2))


def perform(
    command: Command,
    url: str,
    options: Mapping[str, object],
    source: object = None,
    as_json: bool = False,
    quiet: bool = False,
    notices: Sequence[str] = (),
) -> Summary:
    progress = view(quiet)
    try:
        with redirect_stdout(sys.stderr):  # Ray prints there, and stdout is for the result
            summary = execute(command, url, options, progress, source, notices)
    finally:
        progress.close()
    if as_json:
        print_json(summary)
    if as_json and quiet:
        return summary
    from loadgen.report import terminal  # rich is slow to import, so not before the first request

    console = terminal.console_for(sys.stderr if as_json else sys.stdout)
    if quiet:
        terminal.print_verdict(console, summary)
    else:
        terminal.print_summary(console, summary, command.command_report, progress.noted)
    return summary


def view(quiet: bool) -> Progress:
    if quiet:
        return Progress()
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        return Lines(sys.stderr)
    from loadgen.report.live import LiveView

    return LiveView(sys.stderr)


# Run a sweep or read one, and print its result.


SWEEP_HELP = "Ramp each cell of a grid of workloads and server flags, and rank the configurations."


def perform_sweep(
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
    from loadgen.commands.sweep.terminal import print_sweep
    from loadgen.report import terminal  # rich is slow to import

    console = terminal.console_for(sys.stderr if to_stderr else sys.stdout)
    if quiet:
        terminal.print_verdict(console, summary)
    else:
        print_sweep(console, summary)
