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

from loadgen.load.wire import Call, Reply, frame, read_frame
from loadgen.load.worker import Worker
from loadgen.report.words import workers as words

_READ_BUFFER = 4 << 20  # a poll carries request bodies, and the default would pause it every 128 kB
_CLOSE_S = 1.0  # a worker that takes longer to delete its files is killed anyway
_REACH_HEAD_S = 10.0  # enough for any head node that is up


class Link(Protocol):
    remote: bool  # it may have another clock, and other files

    async def call(self, method: str, *arguments: object) -> Any: ...
    async def close(self) -> None: ...


class ChildLink:
    remote = False

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        import_path = os.pathsep.join(path or "." for path in sys.path)
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "loadgen.load.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to the coordinator, which collects their last records
                env=os.environ | {"PYTHONPATH": import_path},
            )
        self._writer: asyncio.StreamWriter | None = None

    async def call(self, method: str, *arguments: object) -> Any:
        if self._writer is None:
            self._reader, self._writer = await asyncio.open_connection(sock=self._socket, limit=_READ_BUFFER)
        self._writer.write(frame(Call(method, arguments)))
        try:
            reply: Reply = await read_frame(self._reader)
        except (EOFError, OSError):
            raise RuntimeError("its process ended") from None
        if reply.error is not None:
            raise RuntimeError(reply.error)
        return reply.result

    async def close(self) -> None:
        if self._writer is None:
            self._socket.close()
        else:
            self._writer.close()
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

        with suppress(Exception), anyio.move_on_after(_CLOSE_S):
            await self.call("close")
        with suppress(Exception):
            ray.kill(self._actor)


def check_ray(address: str) -> None:
    if not find_spec("ray"):
        raise words.ray_missing()
    if address == "local":
        raise words.ray_needs_a_cluster()


def ray_links(address: str, count: int | None, cleanup: ExitStack) -> list[Link]:
    """Blocks while it connects. By default, a worker for each free CPU of the cluster."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    try:
        if not ray.is_initialized():
            _reach_head(address)
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            cleanup.callback(ray.shutdown)
    except Exception as error:
        raise words.cannot_join(address, error) from None
    if not count:
        free_cpus = int(ray.available_resources().get("CPU", 1))
        count = max(1, free_cpus)
    cpus = int(ray.cluster_resources().get("CPU", 0))
    if count > cpus:  # Ray would hold back the actors that do not fit, and say nothing
        raise words.too_few_cpus(cpus)
    actor = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(Worker)
    return [RayLink(actor.remote()) for _ in range(count)]


def _reach_head(address: str) -> None:
    """Ray itself would try a wrong address for ten minutes."""
    if "://" not in address:
        address = f"//{address}"
    head = urlsplit(address)
    if head.port:
        socket.create_connection((head.hostname, head.port), timeout=_REACH_HEAD_S).close()
