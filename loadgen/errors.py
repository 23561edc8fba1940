"""Exit codes, and the errors that reach a user as a message."""

from enum import IntEnum


class Exit(IntEnum):
    PASSED = 0
    FAILED = 1
    USAGE = 2
    INCONCLUSIVE = 3


class LoadgenError(Exception):
    """A cause and, in `hint`, its mend."""

    exit_code = Exit.INCONCLUSIVE

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}".strip()


class UsageError(LoadgenError):
    """Wrong flags or input. Says nothing about the server."""

    exit_code = Exit.USAGE


class Inconclusive(LoadgenError):
    """The test cannot go on, and the server is not to blame."""

    def __init__(self, message: str, hint: str = "", reason: str = "client_error") -> None:
        super().__init__(message, hint)
        self.reason = reason
