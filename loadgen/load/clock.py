"""When a trial began, and whether it has been told to stop."""

import asyncio
import math

import anyio


class Clock:
    def __init__(self) -> None:
        self.start = math.inf  # the trial's time zero, on the monotonic clock
        self.stopping = False
        self._told_to_stop = asyncio.Event()

    @property
    def started(self) -> bool:
        return self.start != math.inf

    def stop(self) -> None:
        self.stopping = True
        self._told_to_stop.set()

    async def pause(self, seconds: float) -> None:
        """Wait, unless told to stop."""
        await pause(seconds, unless=self._told_to_stop)


async def pause(seconds: float, unless: asyncio.Event) -> None:
    if seconds > 0:
        with anyio.move_on_after(seconds):
            await unless.wait()
