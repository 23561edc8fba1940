"""The bytes of one response, and a reader that runs as they arrive, with no task switch for a token."""

import asyncio
from collections.abc import Coroutine, Generator
from types import coroutine

Reading = Coroutine[None, None, None]


@coroutine
def _more() -> Generator[None, None, None]:
    yield


class Inbox:
    """grpclib reads its messages from this. Its own buffer, a queue, would cost a third of a token's time."""

    def __init__(self) -> None:
        self.held = bytearray()
        self._ended = False
        self._reading: Reading | None = None

    async def run(self, reading: Reading) -> None:
        """Until `reading` returns. It may wait for nothing but `recv_data`."""
        self._done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._reading = reading
        try:
            self._advance()
            await self._done
        finally:
            self._reading = None
            reading.close()

    async def recv_data(self, size: int) -> bytes:
        """Fewer only at the end."""
        held = self.held
        while len(held) < size and not self._ended:
            await _more()
        data = bytes(held[:size])
        del held[:size]
        return data

    def add(self, data: bytes) -> None:
        self.held += data
        self._advance()

    def end(self) -> None:
        self._ended = True
        self._advance()

    def _advance(self) -> None:
        if not self._reading or self._done.done():
            return
        try:
            self._reading.send(None)
        except StopIteration:
            self._done.set_result(None)
        except Exception as error:  # loadgen's own bug, which the event loop would take for a broken connection
            self._done.set_exception(error)
