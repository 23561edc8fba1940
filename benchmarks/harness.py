"""Start the paced server, measure a process, and print a table."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import psutil

HERE = Path(__file__).resolve().parent
LOADGEN = [sys.executable, "-m", "loadgen"]
_LIFETIME_S = 1800
_ENVIRONMENT = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until_listening(port: int) -> None:
    for _ in range(1000):
        with suppress(OSError):
            return socket.create_connection(("127.0.0.1", port)).close()
        time.sleep(0.01)
    raise TimeoutError(f"nothing listens on port {port}")


@dataclass
class Pacer:
    url: str
    truth: dict[str, float] = field(default_factory=dict)  # its own view, once it has ended


@contextmanager
def pacer(ttft_ms: float = 100, gap_ms: float = 20, fail_every: int = 0) -> Iterator[Pacer]:
    if not Path("pacer").exists():
        subprocess.run(["cc", "-O2", "-o", "pacer", HERE / "pacer.c"], check=True)
    port = free_port()
    arguments = map(str, (port, ttft_ms, gap_ms, _LIFETIME_S, fail_every))
    with subprocess.Popen(["./pacer", *arguments], stdout=subprocess.PIPE) as process:
        try:
            wait_until_listening(port)
            yield (server := Pacer(f"http://127.0.0.1:{port}"))
        finally:
            process.terminate()
        server.truth = json.loads(process.communicate()[0])


@dataclass
class Cost:
    started: float  # on the wall clock, which the pacer uses
    seconds: float
    cpu_s: float
    memory_mb: float
    output: str

    def json(self) -> Any:
        return json.loads(self.output)


def measure(*words: object, tree: bool = False) -> Cost:
    """Start-up is included. `tree` also samples descendants, for programs that do not wait for theirs."""
    folder, seen, memory = Path(mkdtemp(dir=".")), dict[int, float](), 0
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with (folder / "stdout").open("w") as out, (folder / "stderr").open("w") as err:
        started, command = time.time(), list(map(str, words))
        process = subprocess.Popen(command, stdout=out, stderr=err, env=environment | _ENVIRONMENT, process_group=0)
    try:
        while not (ended := os.wait4(process.pid, os.WNOHANG if tree else 0))[0]:
            resident = 0
            for member in (root := psutil.Process(process.pid), *root.children(recursive=True)):
                with suppress(psutil.Error):
                    seen[member.pid] = sum(member.cpu_times()[:2])
                    resident += member.memory_info().rss
            memory = max(memory, resident)
            time.sleep(0.5)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.returncode, usage = os.waitstatus_to_exitcode(ended[1]), ended[2]
    if process.returncode not in (0, 1, 3):
        raise RuntimeError(f"{command} exited with {process.returncode}:\n{(folder / 'stderr').read_text()[-2000:]}")
    cpu = max(usage.ru_utime + usage.ru_stime, sum(seen.values()))
    memory = max(memory, usage.ru_maxrss << 10)
    return Cost(started, time.time() - started, cpu, memory / 2**20, (folder / "stdout").read_text())


def loadgen(*words: object) -> Cost:
    return measure(*LOADGEN, *words, "--json", "--quiet")


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n## {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
