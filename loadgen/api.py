"""The commands as functions. Keywords are the flags with underscores: `max_concurrency=64`."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from loadgen.experiments.commands import prepare
from loadgen.experiments.session import conduct
from loadgen.load.machine import run_loop
from loadgen.model import Json
from loadgen.report.files import write_reports
from loadgen.report.progress import Progress
from loadgen.results import journal
from loadgen.results.comparison import compare_runs
from loadgen.results.fold import load_fold

Where = str | os.PathLike[str]


class Summary(dict[str, Any]):
    """summary.json. Its keys can also be read as attributes."""

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(key) from None

    @property
    def passed(self) -> bool:
        return bool(self["verdict"] == "passed")


def execute(command: str, url: str, options: Json, progress: Progress, source: Where | None = None) -> Summary:
    main = partial(conduct, *prepare(command, url, options, source and os.fspath(source)), progress)
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return Summary(run_loop(main))
    with ThreadPoolExecutor(1) as pool:  # a notebook or an async test already runs a loop in this thread
        return Summary(pool.submit(run_loop, main).result())


def _call(command: str, url: str, options: Json, source: Where | None = None) -> Summary:
    summary = execute(command, url, options, Progress(), source)
    if summary["signal"]:  # the run is saved; now let Ctrl-C or SIGTERM do to the caller what it would have
        signal.raise_signal(summary["signal"])
    return summary


def ramp(url: str, **options: Any) -> Summary:
    """Raise concurrency until the server fails, then find the exact level."""
    return _call("ramp", url, options)


def run(url: str, **options: Any) -> Summary:
    """Send one load."""
    return _call("run", url, options)


def soak(url: str, **options: Any) -> Summary:
    """Hold a load, and watch for failures and decay."""
    return _call("soak", url, options)


def replay(source: Where, url: str, **options: Any) -> Summary:
    """Send an incident, a run or a trace again, on its own timing."""
    return _call("replay", url, options, source)


def shrink(source: Where, url: str, **options: Any) -> Summary:
    """Cut an incident down to the fewest, smallest requests that still fail."""
    return _call("shrink", url, options, source)


def read_run(folder: Where) -> Summary:
    """Rebuild a run's summary and report from its journal."""
    fold = load_fold(Path(folder).expanduser())
    return Summary(write_reports(fold, running=journal.is_running(fold.folder)))


def compare(before: Where, after: Where, tolerance: float = 0.1) -> Summary:
    """Two runs side by side. The verdict is `failed` on a regression."""
    return Summary(compare_runs(load_fold(Path(before).expanduser()), load_fold(Path(after).expanduser()), tolerance))
