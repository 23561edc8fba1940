"""Start, restart and end the server under test, as far as the flags allow."""

from pathlib import Path

from loadgen.errors import Inconclusive, UsageError
from loadgen.model import Json
from loadgen.server.process import Process, describe_exit, run_command, tail_of_file
from loadgen.settings import Settings
from loadgen.text import Redactor, one_line


class Control:
    def __init__(self, settings: Settings, log: Path, redact: Redactor) -> None:
        self._settings, self._log, self._redact = settings, log, redact
        self.process: Process | None = None
        self.can_restart = bool(settings.server_cmd or settings.restart_cmd)
        given = settings.recovery_timeout
        self.recovery_timeout = (1200.0 if self.can_restart else 30.0) if given is None else given

    def start(self) -> None:
        if self._settings.server_cmd:
            self.process = Process(self._settings.server_cmd, self._log, self._redact)

    def has_exited(self) -> bool:
        """Exit 0 is a launcher that left the server running in the background."""
        return bool(self.process and self.process.exit_code)

    async def check_command(self) -> None:
        """A command that the shell could not run is the user's slip, not the server's failure."""
        if not self.process:
            return
        await self.process.settle(0)
        said = one_line(" ".join(list(self.process.tail)[-2:]))
        code = self.process.exit_code
        if code in (126, 127) or (code == 2 and "sh: " in said and "yntax error" in said):
            raise UsageError(f"--server-cmd could not be run: {said}", "Check the command in a shell.")

    async def restart(self) -> None:
        if self.process:
            await self.process.end()
            self.start()
            return
        assert self._settings.restart_cmd
        code, output = await run_command(self._settings.restart_cmd, max(self.recovery_timeout, 60.0))
        if code != 0:
            how = "did not finish" if code is None else describe_exit(code)
            raise Inconclusive(
                f"--restart-cmd {how}. {one_line(self._redact(output)[-300:], 300)}".strip(),
                "It should restart the server, then exit with 0.",
                reason="restart_failed",
            )

    def log_tail(self) -> list[str]:
        path = self._settings.server_log
        own = list(self.process.tail.copy()) if self.process else []
        return (tail_of_file(Path(path), self._redact) if path else []) or own

    async def remains(self, down: bool) -> Json:
        """The server's exit and last lines, where they can be seen."""
        code = None
        if self.process:
            await self.process.settle(1.0 if down else 0)
            code = self.process.exit_code
        exited = code is not None and (code or down)
        return {"server_exit": describe_exit(code or 0) if exited else None, "log_tail": self.log_tail()}

    async def close(self) -> None:
        if self.process:
            await self.process.end()
