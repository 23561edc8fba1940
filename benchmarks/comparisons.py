"""How often `compare` blames an unchanged simulator, and how often it catches one that is a fifth slower."""

import subprocess
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import loadgen
from benchmarks import checkout, harness

_SAME_PAIRS = 50
_SLOWER_PAIRS = 20
_SLOWDOWN = 1.2
_BASELINES = 2  # for each run. With one, twice the runs would not fit the time without filling the cores.
# As slow as a real model. Many can then run side by side, and a busy machine changes their speed less.
_TIMES_MS = {"--ttft-ms": 125, "--prefill-ms": 125, "--tpot-ms": 25}
_BATCH = 8
_LIFETIME_S = 900  # a simulator ends by itself if the benchmark is killed
_FIXED = {"input_tokens": 50, "output_tokens": 11}  # the medians of the default workload
_RUN = {"concurrency": 4, "requests": 120}
# About 10 users meet it. Confirming a percentile would take three times as long. A ramp that is cut short exits 3.
_RAMP = {"slo": "tpot.mean<55ms", "max_concurrency": 32, "max_duration": 60}


class _Case(NamedTuple):
    command: str
    workload: str
    options: dict[str, Any]
    lanes: int  # its pairs are shared out among these, which run side by side


_CASES = (
    _Case("run", "mixed-length", _RUN, lanes=2),
    _Case("run", "fixed", _RUN | _FIXED, lanes=2),
    _Case("ramp", "mixed-length", _RAMP, lanes=5),
    _Case("ramp", "fixed", _RAMP | _FIXED, lanes=5),
)


class _Lane(NamedTuple):
    case: _Case
    number: int
    usual_url: str
    slower_url: str


class _Exits(NamedTuple):
    same: Counter[int]
    slower: Counter[int]


def comparisons() -> None:
    began = time.monotonic()
    psutil.cpu_percent()  # its next reading counts from here
    results = [*_run_lanes("run"), *_run_lanes("ramp")]
    busy = psutil.cpu_percent()
    rows = [_row(case, [exits for lane, exits in results if lane.case == case]) for case in _CASES]
    header = ["Command", "Workload", "Unchanged: exit 0", "1", "3", f"{_SLOWDOWN - 1:.0%} slower: exit 1", "0", "3"]
    harness.table("Comparisons", header, rows)
    print(f"\n{time.monotonic() - began:.0f} s, with the machine {busy:.0f}% busy.")


def _run_lanes(command: str) -> list[tuple[_Lane, _Exits]]:
    """One command at a time. All together would crowd two cores, and loadgen's own lag would leave pairs undecided."""
    with ExitStack() as stack:
        lanes = [
            _Lane(case, number, stack.enter_context(_simulator(1.0)), stack.enter_context(_simulator(_SLOWDOWN)))
            for case in _CASES
            if case.command == command
            for number in range(case.lanes)
        ]
        with ProcessPoolExecutor(len(lanes)) as pool:
            return list(zip(lanes, pool.map(_run_lane, lanes), strict=True))


@contextmanager
def _simulator(slowdown: float) -> Iterator[str]:
    port = harness.free_port()
    flags = {flag: ms * slowdown for flag, ms in _TIMES_MS.items()}
    flags |= {"--batch": _BATCH, "--port": port, "--lifetime": _LIFETIME_S}
    command = [*harness.LOADGEN, "sim", *(f"{flag}={value}" for flag, value in flags.items())]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=checkout.ROOT) as process:
        try:
            harness.wait_until_listening(port)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def _run_lane(lane: _Lane) -> _Exits:
    """Each run has a seed of its own, and is held against the last unchanged ones."""
    case = lane.case
    seeds = count(lane.number, case.lanes)

    def measure(url: str, kind: str) -> Path:
        seed = next(seeds)
        folder = Path(f"{case.command}-{case.workload}", f"{lane.number}-{seed:03}-{kind}")
        getattr(loadgen, case.command)(url, seed=seed, out=folder, **case.options)
        (folder / "report.html").unlink(missing_ok=True)  # hundreds of them would take gigabytes
        return folder

    exits = _Exits(Counter(), Counter())
    baselines = deque((measure(lane.usual_url, "same") for _ in range(_BASELINES)), maxlen=_BASELINES)
    while pairs_left := _SAME_PAIRS // case.lanes - exits.same.total():
        if exits.slower.total() < _SLOWER_PAIRS // case.lanes:
            slower = measure(lane.slower_url, "slower")
            exits.slower.update(loadgen.compare(baseline, slower).exit_code for baseline in baselines)
        again = measure(lane.usual_url, "same")
        exits.same.update(loadgen.compare(baseline, again).exit_code for baseline in islice(baselines, pairs_left))
        baselines.append(again)
    return exits


def _row(case: _Case, lanes: list[_Exits]) -> list[object]:
    same = sum((exits.same for exits in lanes), Counter[int]())
    slower = sum((exits.slower for exits in lanes), Counter[int]())
    unchanged = [f"{same[0]} of {same.total()}", same[1], same[3]]
    changed = [f"{slower[1]} of {slower.total()}", slower[0], slower[3]]
    return [f"`{case.command}`", case.workload, *unchanged, *changed]
