"""Run a command with the right view, and print its result."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout

import msgspec

from loadgen.commands.execute import execute
from loadgen.model.summary import Summary
from loadgen.report.progress import Lines, Progress
from loadgen.runner.command import Command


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
        terminal.print_summary(console, summary, command.story, progress.noted)
    return summary


def view(quiet: bool) -> Progress:
    if quiet:
        return Progress()
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        return Lines(sys.stderr)
    from loadgen.report.live import LiveView

    return LiveView(sys.stderr)
