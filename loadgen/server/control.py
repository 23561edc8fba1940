"""Start, restart and end the server under test, as far as the flags allow."""

from pathlib import Path

from loadgen.masking import Redactor
from loadgen.report.words import refusals, stops
from loadgen.server.process import Process, describe_exit, run_command, tail_of_file
from loadgen.settings.options import ServerOptions
from loadgen.text import one_line

_RELOAD_S = 1200.0  # a large model takes many minutes to load
_SELF_RECOVERY_S = 30.0  # with no command to run, a longer wait would most often be for nothing
_SHORTEST_COMMAND_S = 60.0  # `docker restart` alone waits 10 s for the old server to stop
_DYING_S = 1.0  # from closing its sockets to its exit
_NOT_RUN = (126, 127)  # a shell's codes for "not executable" and "not found"
_SHELL_MISUSE = 2


class Control:
    def __init__(self, options: ServerOptions, log: Path, redact: Redactor) -> None:
        self._options = options
        self._log = log
        self._redact = redact
        self._process: Process | None = None
        self.can_restart = bool(options.server_cmd or options.restart_cmd)

    @property
    def recovery_timeout(self) -> float:
        if self._options.recovery_timeout is not None:
            return self._options.recovery_timeout
        return _RELOAD_S if self.can_restart else _SELF_RECOVERY_S

    def start(self) -> None:
        if self._options.server_cmd:
            self._process = Process(self._options.server_cmd, self._log, self._redact)

    def has_exited(self) -> bool:
        """Exit 0 is a launcher that left the server running in the background."""
        return bool(self._process and self._process.exit_code)

    def memory(self) -> int | None:
        return self._process.memory() if self._process else None

    async def check_command(self) -> None:
        """A command that the shell could not run is the user's slip, not the server's failure."""
        if not self._process:
            return
        await self._process.settle(0)
        said = one_line(" ".join(list(self._process.tail)[-2:]))
        code = self._process.exit_code
        if code in _NOT_RUN or (code == _SHELL_MISUSE and "sh: " in said and "yntax error" in said):
            raise refusals.command_not_run(said)

    async def restart(self) -> None:
        if command := self._options.restart_cmd:
            code, output = await run_command(command, max(self.recovery_timeout, _SHORTEST_COMMAND_S))
            if code != 0:
                raise stops.restart_failed(None if code is None else describe_exit(code), self._redact(output))
        else:
            await self.close()
            self.start()

    def log_tail(self) -> list[str]:
        path = self._options.server_log
        if path and (lines := tail_of_file(Path(path), self._redact)):
            return lines
        return list(self._process.tail.copy()) if self._process else []

    async def its_exit(self, down: bool) -> str | None:
        """How its process ended, where that can be seen."""
        if not self._process:
            return None
        await self._process.settle(_DYING_S if down else 0)
        code = self._process.exit_code
        if code is None or (code == 0 and not down):
            return None
        return describe_exit(code)

    async def close(self) -> None:
        if self._process:
            await self._process.end()
