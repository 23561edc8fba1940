"""What it takes to shrink a planted bug, and how closely a soak dates one."""

import shlex
from pathlib import Path

from benchmarks.harness import LOADGEN, free_port, loadgen, table
from loadgen.model.events import Preflight
from loadgen.store.journal import read_events

_SMALL = "--input-tokens 64 --output-tokens 16"
_BUGS = {
    "pair=6500+3500:batch-error": "--profile context-edge -c 64 -n 64",
    "in-flight=23:exit": "--profile chat -c 64 -n 64",
    "tokens=24000:exit": "--input-tokens 2000 --output-tokens 16 -c 64 -n 64",
    "cancel=1:exit": "--profile cancellations -c 32 -n 32",
    "in-flight=3,chance=0.33:error": f"{_SMALL} -c 16 -n 16",
}
_SOAK_S = 40
_ONSET_S = 20
_LATE = {"a crash": "exit", "a hang": "hang", "a step": "slow=3", "a slope": "decay=0.1", "cross-talk": "leak"}


def _simulator(fault: str, *flags: str) -> list[str]:
    port = str(free_port())
    command = [*LOADGEN, "sim", "--port", port, "--lifetime", "600", "--fault", fault, *flags]
    return [f"127.0.0.1:{port}", "--server-cmd", shlex.join(command)]


def shrink() -> None:
    rows = (_shrink_row(fault, load) for fault, load in _BUGS.items())
    table("Shrinking", ["Planted bug", "Trials", "Restarts", "Seconds", "Finding"], rows)


def _shrink_row(fault: str, load: str) -> list[object]:
    server = _simulator(fault, "--ttft-ms", "150", "--tpot-ms", "0.02", "--batch", "1000")
    run = loadgen("run", *server, *load.split(), "--seed", 1).json()
    cost = loadgen("shrink", run["run_dir"], *server)
    found = cost.json()
    words = found.get("finding") or found["message"]
    return [f"`{fault}`", len(found["trials"]), found["restarts"], f"{cost.seconds:.0f}", words]


def soak() -> None:
    rows = (_soak_row(name, effect) for name, effect in _LATE.items())
    table(f"A {_SOAK_S} s soak with a fault from {_ONSET_S} s", ["Fault", "Found as", "Onset off by, windows"], rows)


def _soak_row(name: str, effect: str) -> list[object]:
    server = _simulator(f"time={_ONSET_S}:{effect}")
    load = ["-c", 8, "--duration", _SOAK_S, "--stall-timeout", 2, "--first-token-timeout", 2]
    found = loadgen("soak", *server, *load, *_SMALL.split()).json()
    failure = found["failure"]
    if not failure:
        return [name, "missed", ""]
    # The simulator counts from its first request, which is preflight's.
    planted_s = _first_request_s(found["run_dir"]) + _ONSET_S
    windows_off = (failure["at_s"] - planted_s) / found["window_s"]
    return [name, failure["outcome"], f"{windows_off:+.1f}"]


def _first_request_s(folder: str) -> float:
    first = next(event for event in read_events(Path(folder)) if isinstance(event, Preflight))
    return first.record.start_s
