"""The two ways to reach a worker: a child process, and a Ray actor."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from typing import Any, Protocol
from urllib.parse import urlsplit

import anyio

from loadgen.errors import Inconclusive, UsageError
from loadgen.load.worker import Worker, frame, read_frame
from loadgen.text import one_line
from loadgen.units import plural


class Link(Protocol):
    remote: bool

    async def call(self, method: str, *arguments: object) -> Any: ...
    async def close(self) -> None: ...


class ChildLink:
    remote = False

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "loadgen.load.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to the coordinator, which collects their last records
                env=os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
            )
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def call(self, method: str, *arguments: object) -> Any:
        self._streams = self._streams or await asyncio.open_connection(sock=self._socket, limit=1 << 22)
        reader, writer = self._streams
        writer.write(frame((method, arguments)))
        try:
            worked, result = await read_frame(reader)
        except (EOFError, OSError):
            raise RuntimeError("its process ended") from None
        if not worked:
            raise RuntimeError(result)
        return result

    async def close(self) -> None:
        (self._streams[1] if self._streams else self._socket).close()
        self._child.kill()
        self._child.wait()


class RayLink:
    remote = True

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def call(self, method: str, *arguments: object) -> Any:
        return await getattr(self._actor, method).remote(*arguments)

    async def close(self) -> None:
        import ray

        with suppress(Exception), anyio.move_on_after(1):
            await self.call("close")
        with suppress(Exception):
            ray.kill(self._actor)


def check_ray(address: str) -> None:
    if not find_spec("ray"):
        raise UsageError("--ray needs Ray.", "Install loadgen with its extra: pip install '.[ray]' in its checkout.")
    if address == "local":
        raise UsageError("--ray joins a cluster that is already running.", "For this machine alone, use --workers N.")


def ray_links(address: str, count: int | None, cleanup: ExitStack) -> list[Link]:
    """Blocks while it connects. By default, a worker for each free CPU of the cluster."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    try:
        if not ray.is_initialized():
            head = urlsplit(address if "://" in address else f"//{address}")
            if head.port:  # Ray itself would try a wrong address for ten minutes
                socket.create_connection((head.hostname, head.port), timeout=10).close()
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            cleanup.callback(ray.shutdown)
    except Exception as error:
        message = f"Cannot join the Ray cluster at {address}: {one_line(str(error))}"
        hint = "Check the address and the cluster's token with `ray status`."
        raise Inconclusive(message, hint, reason="worker_lost") from None
    # Ray would hold back the actors that do not fit, and say nothing.
    if (count or 1) > (cpus := int(ray.cluster_resources().get("CPU", 0))):
        hint = "Each worker needs one. Lower --workers, or add nodes."
        raise Inconclusive(f"The Ray cluster has {plural(cpus, 'CPU')}.", hint, reason="worker_lost")
    actor = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(Worker)
    return [RayLink(actor.remote()) for _ in range(count or max(1, int(ray.available_resources().get("CPU", 1))))]
