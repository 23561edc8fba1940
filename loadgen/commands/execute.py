"""From a command and what the user gave it, to a summary. The command line and Python both come through here."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

from loadgen.config.parse import parse_options
from loadgen.load.machine import run_loop
from loadgen.load.pool import check_ray
from loadgen.model.summary import Summary
from loadgen.report.progress import Progress
from loadgen.session.lifecycle import run_session
from loadgen.session.session import GLANCE_S, Command, SignalRelay

T = TypeVar("T")


def execute(
    command: Command,
    url: str,
    options: Mapping[str, object],
    progress: Progress,
    source: object = None,
    notices: Sequence[str] = (),
) -> Summary:
    settings = parse_options(command.name, command.options, url, options, source)
    if settings.ray:
        check_ray(settings.ray)
    main = partial(run_session, command, command.prepare(settings), progress, notices)
    if not _in_event_loop():
        return run_loop(main)
    return with_signals(lambda relay: run_loop(partial(main, relay)))


def with_signals(work: Callable[[SignalRelay], T]) -> T:
    """Run `work` in a thread where it may start event loops, and pass Ctrl-C and SIGTERM on to it."""
    relay = SignalRelay()
    if not _in_event_loop():
        with relay.listening():
            return work(relay)
    with relay.listening(), ThreadPoolExecutor(1) as pool:
        run = pool.submit(work, relay)
        while not run.done():  # a handler runs only when this thread wakes, and the signal may go to another
            wait([run], GLANCE_S)
    return run.result()


def _in_event_loop() -> bool:
    """A notebook or an async test already runs one in this thread."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
