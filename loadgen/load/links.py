"""The two ways to reach a worker: a child process, and a Ray actor."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, Protocol

import anyio

from loadgen.errors import Inconclusive, UsageError
from loadgen.load.worker import Worker, frame, read_frame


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


def ray_links(address: str, count: int | None) -> list[Link]:
    """Blocks while it connects. By default, a worker for each free CPU of the cluster."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, ignore_reinit_error=True)
    except Exception as error:
        hint = "Check the address with `ray status`."
        raise Inconclusive(f"Cannot join the Ray cluster: {error}", hint, reason="worker_lost") from None
    actor = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(Worker)
    return [RayLink(actor.remote()) for _ in range(count or max(1, int(ray.available_resources().get("CPU", 1))))]
