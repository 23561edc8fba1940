"""What a token costs the client over gRPC, against one over HTTP."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from statistics import median
from typing import NamedTuple

from benchmarks import checkout
from benchmarks.client import Load
from benchmarks.harness import REPEATS, free_port, in_turns, pacer, table, wait_until_listening
from benchmarks.streams import run_load

# Few enough that neither client fills its core. One that did would read several tokens at once, at less cost.
_LOAD = Load(streams=200)
_ONE_REQUEST = Load(streams=1, tokens=20, rounds=1)
_TTFT_MS = 100
_MOST_RATIO = 3

_Server = Callable[[], AbstractContextManager[str]]


class _Row(NamedTuple):
    cpu_us: float
    tokens_a_second: float


@contextmanager
def _http() -> Iterator[str]:
    with pacer(_TTFT_MS, _LOAD.gap_ms) as server:
        yield server.url


@contextmanager
def _grpc() -> Iterator[str]:
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.grpc_pacer", *map(str, (port, _TTFT_MS, _LOAD.gap_ms))]
    with subprocess.Popen(command, env=os.environ | checkout.variables(checkout.ROOT)) as process:
        try:
            wait_until_listening(port)
            yield f"grpc://127.0.0.1:{port}"
        finally:
            process.terminate()


def _once(server: _Server) -> _Row:
    """Less a run of one request: start-up is the same for both, and would bring them closer than they are."""
    with server() as url:
        fixed = run_load(url, _ONE_REQUEST).cost
        cost = run_load(url, _LOAD, "--no-batch-reads").cost
    tokens = _LOAD.requests * _LOAD.tokens
    return _Row((cost.cpu_s - fixed.cpu_s) * 1e6 / tokens, tokens / cost.json()["trials"][0]["duration_s"])


def grpc() -> None:
    servers: dict[str, _Server] = {"HTTP (chat)": _http, "gRPC (Triton)": _grpc}
    runs = in_turns(servers.values(), _once, REPEATS)
    http, over_grpc = (_Row(*map(median, zip(*rows, strict=True))) for rows in runs.values())
    table(
        f"A token over gRPC: {_LOAD.streams} streams, median of {REPEATS} runs",
        ["Protocol", "CPU µs a token", "Tokens/s", f"Against HTTP (at most {_MOST_RATIO})"],
        (
            [name, f"{row.cpu_us:.1f}", f"{row.tokens_a_second:,.0f}", f"{row.cpu_us / http.cpu_us:.2f}"]
            for name, row in zip(servers, (http, over_grpc), strict=True)
        ),
    )
