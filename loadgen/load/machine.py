"""Get this process ready for load."""

import gc
import resource
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import TypeVar

import anyio

T = TypeVar("T")


def run_loop(main: Callable[[], Awaitable[T]]) -> T:
    return anyio.run(main, backend_options={"use_uvloop": find_spec("uvloop") is not None})


def raise_descriptor_limit(connections: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * connections + 256
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and wanted > soft:
        with suppress(ValueError, OSError):  # running out is then reported as a client error
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextmanager
def short_collections() -> Iterator[None]:
    """A garbage collection over thousands of open requests holds up reads for tens of milliseconds.

    So young objects are collected in small batches, and all of them hardly ever.
    """
    before = gc.get_threshold()
    gc.set_threshold(1000, 2, 2000)
    try:
        yield
    finally:
        gc.set_threshold(*before)
