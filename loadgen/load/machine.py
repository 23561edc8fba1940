"""Get this process ready for load."""

import gc
import os
import resource
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import TypeVar

import anyio

T = TypeVar("T")

_STANDARD_DESCRIPTORS = 3
_DESCRIPTORS_PER_CONNECTION = 2  # the next request may connect before the last has closed
_SPARE_DESCRIPTORS = 256  # for the journal, probes and pipes
_OBJECTS_PER_REQUEST = 200  # twice what an open request holds
_SPARE_OBJECTS = 20_000  # fewer are not worth a pass of the collector


def run_loop(main: Callable[[], Awaitable[T]]) -> T:
    fill_closed_descriptors()
    return anyio.run(main, backend_options={"use_uvloop": find_spec("uvloop") is not None})


def fill_closed_descriptors() -> None:
    """Otherwise a socket or a journal gets the number of a standard stream, and uvloop aborts on closing it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) < _STANDARD_DESCRIPTORS:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def raise_descriptor_limit(connections: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS_PER_CONNECTION * connections + _SPARE_DESCRIPTORS
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and wanted > soft:
        with suppress(ValueError, OSError):  # running out is then reported as a client error
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextmanager
def manual_collection() -> Iterator[None]:
    """The collector's own passes over open requests hold up reads for tens of milliseconds, and find nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def collect_garbage(open_requests: int) -> None:
    """Only once more objects have piled up than the open requests explain. Errors and closed connections do that."""
    new_objects = gc.get_count()[0]
    if new_objects > _SPARE_OBJECTS + _OBJECTS_PER_REQUEST * open_requests:
        gc.collect()
