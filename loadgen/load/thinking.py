"""A closed loop of people: each of N users pauses between its requests, so few of them are in flight at once."""

from time import monotonic

from anyio.abc import TaskGroup

from loadgen.load.clock import Clock
from loadgen.load.supply import Supply
from loadgen.load.ticket import Converse, Ticket
from loadgen.model.think import ThinkTime
from loadgen.model.trial import Trial


class ThinkingLoop:
    """A user takes its request after the pause. Taken before, the last ones would straggle and thin the load."""

    def __init__(
        self,
        trial: Trial,
        think: ThinkTime,
        seed: int,
        supply: Supply,
        clock: Clock,
        converse: Converse,
        tasks: TaskGroup,
    ) -> None:
        self._trial = trial
        self._think = think
        self._seed = seed
        self._supply = supply
        self._clock = clock
        self._converse = converse
        self._tasks = tasks

    async def prepare(self) -> list[Ticket]:
        """There is no opening burst to hold back."""
        return []

    async def run(self) -> None:
        users = self._trial.concurrency or 1
        for user in range(self._trial.part, users, self._trial.parts):
            due = self._clock.start + self._think.arrival(self._seed, user, users)
            await self._supply.wait_for_request(due - monotonic())
            if self._clock.stopping or not self._supply.has_more:
                return
            self._tasks.start_soon(self._user)

    async def _user(self) -> None:
        while (request := await self._supply.take()) is not None:
            back_off_s = await self._converse(request, None)
            think_s = self._think.pause(self._seed, request.index, turn=0)
            await self._supply.wait_for_request(max(back_off_s, think_s))
