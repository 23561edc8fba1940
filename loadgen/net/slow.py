"""A client that stops reading for a while, so that the server has to hold what it makes."""

from collections.abc import Callable

from loadgen.net.connection import Link, Listener

RECEIVE_BUFFER = 4096  # about the least that kernels allow, so that it fills within a few dozen events


class SlowReader:
    """Stands in front of a listener, so that no other exchange pays for it."""

    def __init__(self, listener: Listener, seconds: float, has_begun: Callable[[], bool]) -> None:
        self.connection: Link | None = None  # none with httpx's own transport, whose caller waits instead
        self.resumes_at = 0.0  # on the monotonic clock, once it has paused
        self._listener = listener
        self._seconds = seconds
        self._has_begun = has_begun

    async def ready(self) -> None:
        await self._listener.ready()

    def on_sent(self, at: float, reused: bool, resent: bool) -> None:
        self._listener.on_sent(at, reused, resent)

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self._listener.on_head(status, headers)

    def on_body(self, data: bytes, at: float) -> None:
        self._listener.on_body(data, at)
        if not self.resumes_at and self._has_begun():
            self.resumes_at = at + self._seconds
            if self.connection:
                self.connection.pause(self._seconds)
