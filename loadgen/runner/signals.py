"""Ctrl-C and SIGTERM halt a run, whichever thread its event loop is in."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
from anyio.abc import TaskStatus

from loadgen.errors import StopReason
from loadgen.model.events import End
from loadgen.runner.session import Halt

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
GLANCE_S = 0.05  # too short for a person to notice


class Relay:
    """Only the main thread gets signals. This takes them from there to a run in another thread."""

    def __init__(self) -> None:
        self.caught: int | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        if not _in_main_thread():
            yield
            return
        with _handlers_restored():
            for number in _SIGNALS:
                signal.signal(number, self._catch)
            yield

    def _catch(self, number: int, _frame: object) -> None:
        if _stops_a_run(number):
            self.caught = self.caught or number


async def catch_signals(halt: Halt, relay: Relay | None, task_status: TaskStatus[None]) -> None:
    if relay:
        task_status.started()
        while not relay.caught:
            await anyio.sleep(GLANCE_S)
        _interrupt(halt, relay.caught)
    elif _in_main_thread():
        with _handlers_restored(), anyio.open_signal_receiver(*_SIGNALS) as received:
            task_status.started()
            async for number in received:
                if _stops_a_run(number):
                    _interrupt(halt, number)
    else:
        task_status.started()


def _stops_a_run(number: int) -> bool:
    return number != signal.SIGHUP  # a closed terminal does not


def _interrupt(halt: Halt, number: int) -> None:
    halt(End(stop_reason=StopReason.INTERRUPTED, signal=int(number)))


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def _handlers_restored() -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
