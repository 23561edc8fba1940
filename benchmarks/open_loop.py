"""Measures how late requests leave in an open loop, and the CPU time that each one costs."""

from pathlib import Path
from statistics import median
from time import monotonic
from typing import NamedTuple

import psutil

from benchmarks import checkout
from benchmarks.client import PROMPT_TOKENS
from benchmarks.harness import REPEATS, in_turns, loadgen, pacer, table

_SECONDS = 20
_HEADER = [
    "Requests/s",
    "Tokens each",
    "Workers",
    "Code",
    "Send lateness p50, ms",
    "p99",
    "p99, best to worst",
    "CPU ms a request",
    "Stolen",
    "Passed",
]


class _Load(NamedTuple):
    rate: int
    tokens: int
    workers: int = 1


class _Run(NamedTuple):
    p50_ms: float
    p99_ms: float
    cpu_ms: float
    stolen: float  # of one core, by the host of a virtual machine. No client can send meanwhile.
    passed: bool


_LOADS = [
    _Load(rate=100, tokens=20),
    _Load(rate=400, tokens=20),
    _Load(rate=1000, tokens=4),
    _Load(rate=1000, tokens=20),
    _Load(rate=1000, tokens=20, workers=2),
]


def open_loop(repeats: int = REPEATS, against: str | None = None) -> None:
    """Measure each load. With a commit, measure that too, in turns with the checkout."""
    roots = {"checkout": checkout.ROOT}
    if against is not None:
        roots[against] = checkout.export(against)
    cases = [(load, code) for load in _LOADS for code in roots]
    runs = in_turns(cases, lambda case: _once(case[0], roots[case[1]]), repeats)
    title = f"Poisson arrivals for {_SECONDS} s, median of {repeats}"
    table(title, _HEADER, (_row(load, code, runs[load, code]) for load, code in cases))


def _once(load: _Load, root: Path) -> _Run:
    pace = ["--rate", load.rate, "--duration", f"{_SECONDS}s", "--workers", load.workers]
    lengths = ["--input-tokens", PROMPT_TOKENS, "--output-tokens", load.tokens]
    start = monotonic()
    stolen_before_s = psutil.cpu_times().steal
    with pacer() as server:
        cost = loadgen("run", server.url, *pace, *lengths, root=root)
    stolen_s = psutil.cpu_times().steal - stolen_before_s
    summary = cost.json()
    lateness = summary["trials"][0]["send_lateness_ms"]
    return _Run(
        p50_ms=lateness["p50"],
        p99_ms=lateness["p99"],
        cpu_ms=cost.cpu_s * 1000 / summary["totals"]["requests"],
        stolen=stolen_s / (monotonic() - start),
        passed=summary["verdict"] == "passed",
    )


def _row(load: _Load, code: str, runs: list[_Run]) -> list[object]:
    tails = [run.p99_ms for run in runs]
    return [
        f"{load.rate:,}",
        load.tokens,
        load.workers,
        code,
        f"{median(run.p50_ms for run in runs):.1f}",
        f"{median(tails):.1f}",
        f"{min(tails):.1f} to {max(tails):.1f}",
        f"{median(run.cpu_ms for run in runs):.2f}",
        f"{median(run.stolen for run in runs):.1%}",
        f"{sum(run.passed for run in runs)} of {len(runs)}",
    ]
