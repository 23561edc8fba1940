"""From a command and what the user gave it, to a summary. The command line and Python both come through here."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from loadgen.load.links import check_ray
from loadgen.load.machine import run_loop
from loadgen.model.summary import Summary
from loadgen.report.progress import Progress
from loadgen.runner.command import Command
from loadgen.runner.conduct import conduct
from loadgen.settings.parse import parse_options


def execute(
    command: Command, url: str, options: Mapping[str, object], progress: Progress, source: object = None
) -> Summary:
    settings = parse_options(command.name, command.options, url, options, source)
    if settings.ray:
        check_ray(settings.ray)
    main = partial(conduct, command, command.prepare(settings), progress)
    if not _in_event_loop():
        return run_loop(main)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run_loop, main).result()


def _in_event_loop() -> bool:
    """A notebook or an async test already runs one in this thread."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
