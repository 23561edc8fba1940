"""Whether a ramp finds the true rate of a simulator with so many slots, and its true limits on lengths."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any

from benchmarks.harness import LOADGEN, free_port, loadgen, table

_SERVERS = ((1, 50), (2, 200), (4, 150), (8, 200), (16, 300))  # slots, and the milliseconds that a request takes
_SEEDS = range(1, 5)
_LENGTHS = (("input-tokens", "prompt"), ("output-tokens", "answer"))
_LIMITS = (129, 1000, 4097)
_AT_ONCE = 5  # ramps. Each is mostly idle.
_TARGET = 0.1


def _ramp(simulator: str, *flags: object) -> Any:
    port = free_port()
    command = f"{shlex.join(LOADGEN)} sim --port {port} --lifetime 900 --prefill-ms 0 --tpot-ms 0 {simulator}"
    return loadgen("ramp", f"127.0.0.1:{port}", "--server-cmd", command, "--out", f"ramp-{port}", *flags).json()


def _rate(server: tuple[int, int], seed: int) -> float:
    slots, service_ms = server
    simulator = f"--slots {slots} --ttft-ms {service_ms} --batch 1000000"
    summary = _ramp(simulator, "--axis", "rate", "--output-tokens", 2, "--seed", seed)
    return float(summary["highest_passing_level"] or 0)


def _length(axis: tuple[str, str], limit: int) -> list[object]:
    name, trigger = axis
    summary = _ramp(f"--ttft-ms 0 --fault {trigger}={limit}:error", "--axis", name)
    return [name, limit, summary["highest_passing_level"], len(summary["trials"])]


def capacity() -> None:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        found = {server: [pool.submit(_rate, server, seed) for seed in _SEEDS] for server in _SERVERS}
        rows = []
        for (slots, service_ms), runs in found.items():
            true = 1000 * slots / service_ms
            rates = [run.result() for run in runs]
            within = sum(abs(rate / true - 1) <= _TARGET for rate in rates)
            rows.append([slots, service_ms, f"{true:.1f}", ", ".join(f"{rate:g}" for rate in rates), within])
        table("Rates", ["Slots", "Service, ms", "True rate", "Found", "Within 10%"], rows)
        lengths = [pool.submit(_length, axis, limit) for axis, limit in product(_LENGTHS, _LIMITS)]
        table("Lengths", ["Axis", "True limit", "Found", "Trials"], (each.result() for each in lengths))
