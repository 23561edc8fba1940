"""The simulator as a process: its socket, its limits, and uvicorn."""

import resource
import signal
import socket
from contextlib import suppress

import uvicorn

from loadgen.sim.app import App
from loadgen.sim.barrier import Barrier, reporting_protocol
from loadgen.sim.config import Config

_BACKLOG = 4096  # a large burst connects all at once
_DESCRIPTORS = 65536  # where the hard limit is infinite, which some systems refuse as a soft one


def serve(port: int, config: Config, lifetime: float | None) -> None:
    _raise_descriptor_limit()
    app = App(config)  # first, so that a bug at start-up strikes before the port opens
    listener = socket.create_server(("127.0.0.1", port), backlog=_BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"Simulator on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    if lifetime:
        _end_after(lifetime)
    options = uvicorn.Config(
        app,
        log_level="critical",
        lifespan="off",
        ws="none",
        backlog=_BACKLOG,
        timeout_graceful_shutdown=0,
        interface="asgi3",
        proxy_headers=False,  # they would change the address by which the barrier knows a connection
    )
    if config.barrier_s:
        app.barrier = Barrier(listener, config.barrier_s)
        options.http = reporting_protocol(app.barrier)
    uvicorn.Server(options).run([listener])


def _raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = hard
    if hard == resource.RLIM_INFINITY:
        soft = _DESCRIPTORS
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def _end_after(seconds: float) -> None:
    """By SIGTERM, so that uvicorn shuts down in its usual way."""
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGTERM))
    signal.setitimer(signal.ITIMER_REAL, seconds)
