"""The server as a child process, and the user's restart command."""

import os
import signal
import subprocess
import tempfile
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path
from time import monotonic

import anyio
import psutil

from loadgen.text import Redactor, clip

LOG_LIMIT = 256 << 20
TAIL_LINES = 200
# If loadgen is killed outright, the pipe closes and this ends the server's group.
_GUARD = 'read _; kill -TERM -"$0" && sleep 2; kill -KILL -"$0"'


def describe_exit(code: int) -> str:
    number = -code if code < 0 else code - 128  # a shell reports a signal as 128 + its number
    with suppress(ValueError):
        return f"was killed by {signal.Signals(number).name}"
    return f"exited with code {code}"


class Process:
    """One run of a shell command in a process group of its own, with its output kept."""

    def __init__(self, command: str, log: Path, redact: Redactor) -> None:
        self.tail: deque[str] = deque(maxlen=TAIL_LINES)
        self._popen = subprocess.Popen(
            command,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            env={"PYTHONUNBUFFERED": "1"} | os.environ,
        )
        self._guard = subprocess.Popen(
            ["sh", "-c", _GUARD, str(self._popen.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._known: set[psutil.Process] = set()
        self._pump = threading.Thread(target=self._copy_output, args=(log, redact), daemon=True)
        self._pump.start()

    def _copy_output(self, log: Path, redact: Redactor) -> None:
        assert self._popen.stdout
        with self._popen.stdout as output:
            while raw := output.readline(1 << 20):
                line = redact(raw.decode(errors="replace"))
                self.tail.append(clip(line.rstrip(), 2000))
                # A full disk must not block the server on its pipe.
                with suppress(OSError):
                    _append(log, line)

    @property
    def exit_code(self) -> int | None:
        return self._popen.poll()

    async def settle(self, seconds: float) -> None:
        """A dying server closes its sockets a moment before its exit and last words can be seen."""
        deadline = monotonic() + seconds
        while self.exit_code is None and monotonic() < deadline:
            await anyio.sleep(0.01)
        deadline = monotonic() + 0.2
        while self.exit_code is not None and self._pump.is_alive() and monotonic() < deadline:
            await anyio.sleep(0.01)

    def family(self) -> list[psutil.Process]:
        """Its living descendants, with any seen earlier that have left the group since."""
        with suppress(psutil.Error):
            if self.exit_code is None:
                root = psutil.Process(self._popen.pid)
                self._known |= {root, *root.children(recursive=True)}
        self._known = {process for process in self._known if _is_alive(process)}
        return list(self._known)

    def memory(self) -> int | None:
        total = 0
        for process in self.family():
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total or None

    async def end(self, patience: float = 3.0) -> None:
        with anyio.CancelScope(shield=True):
            self._known |= {process for process in psutil.process_iter() if self._in_group(process)}
            for number, wait in ((signal.SIGTERM, patience), (signal.SIGKILL, 5.0)):
                strays = [process for process in self.family() if not self._in_group(process)]
                with suppress(OSError):
                    os.killpg(self._popen.pid, number)
                for process in strays:
                    with suppress(psutil.Error):
                        process.send_signal(number)
                deadline = monotonic() + wait
                while self.family() and monotonic() < deadline:
                    await anyio.sleep(0.02)
            await self.settle(1.0)
            self._guard.kill()
            self._guard.communicate()

    def _in_group(self, process: psutil.Process) -> bool:
        try:
            return os.getpgid(process.pid) == self._popen.pid
        except OSError:
            return False


async def run_command(command: str, timeout: float) -> tuple[int | None, str]:
    """Its exit code, or None if it ran out of time, and its output. What it starts is left running."""
    # A file, not a pipe: a server that the command starts inherits it, and must outlive loadgen.
    with tempfile.TemporaryFile() as output:
        popen = subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        try:
            with anyio.move_on_after(timeout):
                while popen.poll() is None:
                    await anyio.sleep(0.02)
        finally:
            if (code := popen.poll()) is None:
                os.killpg(popen.pid, signal.SIGKILL)
                popen.wait()
        return code, os.pread(output.fileno(), 1 << 20, 0).decode(errors="replace")


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _append(log: Path, line: str) -> None:
    with log.open("a", encoding="utf-8") as file:
        file.write(line)
        full = file.tell() > LOG_LIMIT
    if full:
        log.replace(log.with_name(log.name + ".1"))


def tail_of_file(path: Path, redact: Redactor) -> list[str]:
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - (256 << 10)))
            lines = redact(file.read().decode(errors="replace")).splitlines()
    except OSError:
        return []
    return [clip(line, 2000) for line in lines[bool(start) :][-TAIL_LINES:]]
