"""One hunt, and one run of a finding's script, each against a simulator of its own."""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks import checkout
from benchmarks.harness import LOADGEN, free_port, wait_until_listening
from benchmarks.hunts.planted import ADAPTERS, Bug

_SAMPLE_S = 1.0
_OVERTIME_S = 300  # a hunt that is this late will not end
_ENDING_S = 30  # for a hunt to save its run and end its server
_SCRIPT_LIMIT_S = 180  # a script that shows a hang has to wait for it


class Hunt(NamedTuple):
    summary: dict[str, Any]
    folder: Path
    seconds: float
    resident_mb: list[float]  # of the hunt without its server, at even steps


def _simulator(port: int, lifetime_s: float, bugs: Iterable[Bug], habits: Iterable[str] = ()) -> list[str]:
    """It ends by itself if the benchmark is killed."""
    words = [*LOADGEN, "sim", f"--port={port}", f"--lifetime={lifetime_s}"]
    words += [f"--adapter={name}" for name in ADAPTERS]
    words += [f"--fault={bug.fault}" for bug in bugs]
    return words + [f"--habit={name}" for name in habits]


def _environment() -> dict[str, str]:
    environment = os.environ | checkout.variables(checkout.ROOT)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or every restart would compile the simulator again
    return environment


def hunt(folder: Path, seed: int, duration_s: float, bugs: Sequence[Bug] = (), habits: Iterable[str] = ()) -> Hunt:
    folder.mkdir(parents=True)
    port = free_port()
    limit_s = duration_s + _OVERTIME_S
    command = [*LOADGEN, "hunt", f"127.0.0.1:{port}", f"--duration={duration_s:g}s", f"--seed={seed}", "--json"]
    command += ["--server-cmd", shlex.join(_simulator(port, limit_s, bugs, habits)), "--out", str(folder / "run")]
    printed = folder / "stdout"
    said = folder / "stderr"
    started = time.monotonic()
    with printed.open("w") as out, said.open("w") as err:
        process = subprocess.Popen(command, stdout=out, stderr=err, env=_environment())
    try:
        resident_mb = _follow(process, started + limit_s)
    finally:
        _end(process)
    try:
        summary = json.loads(printed.read_text())
    except ValueError:
        raise RuntimeError(f"the hunt exited with {process.returncode} and no summary: see {said}") from None
    return Hunt(summary, folder / "run", time.monotonic() - started, resident_mb)


def _follow(process: subprocess.Popen[bytes], deadline: float) -> list[float]:
    resident_mb = []
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(psutil.Error):
            resident_mb.append(psutil.Process(process.pid).memory_info().rss / 2**20)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SAMPLE_S)
    return resident_mb


def _end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_ENDING_S)
    process.kill()
    process.wait()


def script_exit(script: Path, bugs: Sequence[Bug]) -> int | None:
    """Against a fresh simulator with these bugs. None if the script does not end."""
    port = free_port()
    environment = _environment()
    quiet = subprocess.DEVNULL
    command = _simulator(port, 2 * _SCRIPT_LIMIT_S, bugs)
    with subprocess.Popen(command, stdout=quiet, stderr=quiet, env=environment) as server:
        try:
            wait_until_listening(port)
            words = [sys.executable, str(script), f"http://127.0.0.1:{port}"]
            return subprocess.run(words, stdout=quiet, stderr=quiet, timeout=_SCRIPT_LIMIT_S, check=False).returncode
        except subprocess.TimeoutExpired:
            return None
        finally:
            server.kill()
