"""Measures the CPU time that a token costs the client, and the error of its timings."""

import sys
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import checkout, peers
from benchmarks.client import PROMPT_TOKENS, Client, Load, Result
from benchmarks.harness import HERE, REPEATS, Ttft, in_turns, loadgen, measure, pacer, table, ttft_of

_OURS = "loadgen"
_HEADER = ["CPU µs a token", "TTFT error p50, ms", "p99", "Load delivered", "Memory, MB", "First request, s"]


class Row(NamedTuple):
    cpu_us: float
    ttft_error: Ttft | None
    delivered: float
    memory_mb: float
    first_request_s: float

    def cells(self) -> list[str]:
        errors = ["", ""]
        if self.ttft_error is not None:
            errors = [f"{error:+,.1f}" for error in self.ttft_error]
        return [
            f"{self.cpu_us:.1f}",
            *errors,
            f"{self.delivered:.1%}",
            f"{self.memory_mb:,.0f}",
            f"{self.first_request_s:.2f}",
        ]


def run_load(url: str, load: Load, *flags: str, root: Path = checkout.ROOT) -> Result:
    lengths = ["--input-tokens", PROMPT_TOKENS, "--output-tokens", load.tokens]
    cost = loadgen("run", url, "-c", load.streams, "-n", load.requests, "--workers", 1, *lengths, *flags, root=root)
    summary = cost.json()
    outcomes = summary["totals"]["outcomes"]
    if outcomes != {"ok": load.requests}:
        raise RuntimeError(f"not every request was ok: {outcomes}")
    return Result(cost, ttft_of(summary))


def _with_flag(flag: str, url: str, load: Load) -> Result:
    return run_load(url, load, flag)


def _floor(url: str, load: Load) -> Result:
    cost = measure(sys.executable, HERE / "floor.py", url, load.streams, load.rounds, load.tokens)
    return Result(cost, ttft=None)


def _once(client: Client, load: Load) -> Row:
    with pacer(gap_ms=load.gap_ms) as server:
        cost, ttft = client(server.url, load)
    return Row(
        cpu_us=cost.cpu_s * 1e6 / (load.requests * load.tokens),
        ttft_error=None if ttft is None else server.error_of(ttft),
        delivered=server.mean_streams / load.streams,
        memory_mb=cost.memory_mb,
        first_request_s=server.first_request - cost.started,
    )


def _median_row(rows: list[Row]) -> Row:
    return Row(
        cpu_us=median(row.cpu_us for row in rows),
        ttft_error=_median_ttft([row.ttft_error for row in rows if row.ttft_error is not None]),
        delivered=median(row.delivered for row in rows),
        memory_mb=median(row.memory_mb for row in rows),
        first_request_s=median(row.first_request_s for row in rows),
    )


def _median_ttft(runs: list[Ttft]) -> Ttft | None:
    if not runs:
        return None
    return Ttft(median(run.p50 for run in runs), median(run.p99 for run in runs))


def _clients(peers_cache: Path | None, against: str | None) -> dict[str, Client]:
    clients: dict[str, Client] = {_OURS: run_load}
    clients |= {f"loadgen {flag}": partial(_with_flag, flag) for flag in ("--no-check-content", "--no-batch-reads")}
    if against is not None:
        clients[f"loadgen at {against}"] = partial(run_load, root=checkout.export(against))
    clients["only reading the sockets"] = _floor
    if peers_cache is not None:
        peers.install(peers_cache)
        for name, peer in peers.PEERS.items():
            clients[name] = partial(peer, peers_cache)
    return clients


def accuracy(peers_cache: Path | None = None, against: str | None = None, repeats: int = REPEATS) -> None:
    """Measure 1,000 streams. The peers run too if given a folder for their venvs, and so does a given commit."""
    load = Load(streams=1000)
    clients = _clients(peers_cache, against)
    runs = in_turns(clients, lambda name: _once(clients[name], load), repeats)
    medians = {name: _median_row(rows) for name, rows in runs.items()}
    our_cpu_us = medians[_OURS].cpu_us
    how = "one run" if repeats == 1 else f"median of {repeats} runs"
    table(
        f"{load.streams:,} streams, {how}",
        ["Client", *_HEADER, "loadgen's CPU against it"],
        ([name, *row.cells(), f"{our_cpu_us / row.cpu_us:.2f}"] for name, row in medians.items()),
    )


def scale() -> None:
    loads = [
        Load(streams=100),
        Load(streams=500),
        Load(streams=1000),
        Load(streams=2000),
        Load(streams=10_000, gap_ms=200, tokens=100, rounds=2),
    ]
    table("By number of streams", ["Streams", "Tokens/s each", *_HEADER], map(_scale_row, loads))


def _scale_row(load: Load) -> list[str]:
    return [f"{load.streams:,}", f"{1000 / load.gap_ms:g}", *_once(run_load, load).cells()]
