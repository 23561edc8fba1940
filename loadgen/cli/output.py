"""Run a command with the right view, and print its result."""

import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

from loadgen import api
from loadgen.model import Json
from loadgen.report.progress import Lines, Progress


def print_json(value: Json) -> None:
    print(json.dumps(value, indent=2))


def execute(
    command: str, url: str, options: Json, source: Path | str | None = None, as_json: bool = False, quiet: bool = False
) -> Json:
    progress = Progress() if quiet else Lines(sys.stderr)
    if not quiet and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        from loadgen.report.live import LiveView

        progress = LiveView(sys.stderr)
    try:
        with redirect_stdout(sys.stderr):  # Ray prints there, and stdout is for the result
            summary = api.execute(command, url, options, progress, source)
    finally:
        progress.close()
    if as_json:
        print_json(summary)
    if not (as_json and quiet):
        from loadgen.report import terminal  # rich is slow to import, so not before the first request

        console = terminal.console_for(sys.stderr if as_json else sys.stdout)
        if quiet:
            terminal.print_verdict(console, summary)
        else:
            terminal.print_summary(
                console, summary, [text for text in summary["warnings"] if text not in progress.noted]
            )
    return summary
