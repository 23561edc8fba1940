"""What a token costs the client, and how true its timings stay."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import peers
from benchmarks.harness import HERE, Cost, loadgen, measure, pacer, table

ROUNDS, REPEATS = 4, 3
Client = Callable[[str, int, int, int], tuple[Cost, float | None, float | None]]
_HEADER = ["CPU µs a token", "TTFT error p50, ms", "p99", "Load delivered", "Memory, MB", "First request, s"]


class Row(NamedTuple):
    cpu_us: float
    p50_error: float | None
    p99_error: float | None
    delivered: float
    memory_mb: float
    first_request_s: float

    def cells(self) -> list[str]:
        errors = ["" if error is None else f"{error:+,.1f}" for error in (self.p50_error, self.p99_error)]
        rest = f"{self.delivered:.1%}", f"{self.memory_mb:,.0f}", f"{self.first_request_s:.2f}"
        return [f"{self.cpu_us:.1f}", *errors, *rest]


def _ours(url: str, streams: int, requests: int, tokens: int) -> peers.Result:
    lengths = "--input-tokens", 128, "--output-tokens", tokens
    cost = loadgen("run", url, "-c", streams, "-n", requests, *lengths, "--check-content")
    totals = cost.json()["totals"]
    if totals["outcomes"] != {"ok": requests}:
        raise RuntimeError(f"not every request was ok: {totals['outcomes']}")
    return cost, totals["ttft_ms"]["p50"], totals["ttft_ms"]["p99"]


def _floor(url: str, streams: int, requests: int, tokens: int) -> tuple[Cost, None, None]:
    return measure(sys.executable, HERE / "floor.py", url, streams, requests // streams, tokens), None, None


def _once(client: Client, streams: int, gap_ms: float = 20, tokens: int = 200, rounds: int = ROUNDS) -> Row:
    with pacer(100, gap_ms) as server:
        cost, p50, p99 = client(server.url, streams, streams * rounds, tokens)
    truth = server.truth
    return Row(
        cost.cpu_s * 1e6 / (streams * rounds * tokens),
        p50 and p50 - truth["ttft_p50"],
        p99 and p99 - truth["ttft_p99"],
        truth["mean_streams"] / streams,
        cost.memory_mb,
        truth["first_request"] - cost.started,
    )


def accuracy(cache: Path | None = None) -> None:
    """With a cache folder for their venvs, the peers run too."""
    clients: dict[str, Client] = {"loadgen": _ours, "only reading the sockets": _floor}
    if cache:
        peers.install(cache)
        clients |= {name: partial(run, cache) for name, run in peers.PEERS.items()}
    # In turns, so that a busy spell on the machine falls on all of them.
    turns = [{name: _once(client, 1000) for name, client in clients.items()} for _ in range(REPEATS)]
    rows = {
        name: Row(
            *(None if None in column else median(column) for column in zip(*(t[name] for t in turns), strict=True))
        )
        for name in clients
    }
    table(
        f"1,000 streams, median of {REPEATS} runs",
        ["Client", *_HEADER, "loadgen's CPU against it"],
        ([name, *row.cells(), f"{rows['loadgen'].cpu_us / row.cpu_us:.2f}"] for name, row in rows.items()),
    )


def scale() -> None:
    loads = (100, 20, 200, 4), (1000, 20, 200, 4), (10_000, 200, 100, 2)
    rows = ([f"{load[0]:,}", f"{1000 / load[1]:g}", *_once(_ours, *load).cells()] for load in loads)
    table("By number of streams", ["Streams", "Tokens/s each", *_HEADER], rows)


def open_loop() -> None:
    def rows() -> Iterator[list[object]]:
        for rate, tokens, workers in ((100, 20, 1), (1000, 4, 1), (1000, 20, 1), (1000, 20, 2)):
            with pacer() as server:
                load = "--rate", rate, "--duration", "20s", "--input-tokens", 128, "--output-tokens", tokens
                summary = loadgen("run", server.url, *load, "--workers", workers, "--check-content").json()
            late = [f"{summary['trials'][0]['send_lateness_ms'][name]:.1f}" for name in ("p50", "p99")]
            yield [f"{rate:,}", tokens, workers, *late, f"{summary['client']['max_cpu']:.0%}", summary["verdict"]]

    header = ["Requests/s", "Tokens each", "Workers", "Send lateness p50, ms", "p99", "Highest CPU", "Verdict"]
    table("Poisson arrivals for 20 s", header, rows())
