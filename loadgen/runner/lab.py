"""An inquest's requests, on the real server. They wear it like any others, but are no part of a trial's figures."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from loadgen.load.engine import Engine
from loadgen.model.answers import Heard
from loadgen.model.job import Job
from loadgen.model.record import REFUSED, Record
from loadgen.model.request import Request
from loadgen.model.traffic import Ended, LoadEvent, Sent
from loadgen.model.trial import RERUN, Trial
from loadgen.protocols.encode import encode
from loadgen.protocols.faults import is_internal
from loadgen.protocols.greedy import greedy
from loadgen.search.inquest import Alone
from loadgen.server.supervisor import Supervisor
from loadgen.store.flight import Flight, Scene
from loadgen.workload.recorded import Script

# Greedy decoding and logprobs are loadgen's own additions, and a server may turn them down.
_HARMLESS = ("ok", "cancelled", "rejected", "throttled")
# Random words leave a model many ways to go on, so a sampled answer of this length never comes twice.
_PROSE_WORDS = 16
_PROSE_TOKENS = 16


class Adjourned(Exception):
    """A request failed outright, which says more than any inquest."""

    def __init__(self, request: Request, record: Record) -> None:
        self.request = request
        self.record = record


class ServerLab:
    def __init__(self, supervisor: Supervisor, job: Job, spend: Callable[[Request], None]) -> None:
        self.sent = 0
        self._supervisor = supervisor
        self._job = job
        self._spend = spend
        self._flight = Flight()
        self._altered: set[bytes | None] = set()  # the bodies that have those additions

    def greedy(self, request: Request, logprobs: bool = False) -> Request:
        altered = greedy(request, self._job.dialect, logprobs)
        if altered.body != request.body:
            self._altered.add(altered.body)
        return altered

    async def alone(self, request: Request) -> Alone:
        self._count(request)
        solo = await self._supervisor.alone(self._job, lambda: request)
        record = solo.record
        # Some turn the additions down with a 500, before any token.
        at_once = record.outcome == "server_error" and not (record.output_tokens or is_internal(record.said))
        if record.outcome not in _HARMLESS and not (at_once and request.body in self._altered):
            raise Adjourned(request, record)
        return Alone(solo.heard, solo.idle)

    async def obeys_temperature(self) -> bool:
        """The first answer is left out, since the later ones may come from a cache and round another way."""
        docket = self._supervisor.docket
        if docket.obeys_temperature is None:
            prose = self._supervisor.prober.of_words(self._job, _PROSE_WORDS)
            request = self.greedy(encode(replace(prose, output_tokens=_PROSE_TOKENS), self._job.dialect))
            _, second, third = [(await self.alone(request)).heard.text for _ in range(3)]
            docket.obeys_temperature = second == third
        return docket.obeys_temperature

    async def together(self, requests: Sequence[Request], level: int) -> list[Heard]:
        for request in requests:
            self._count(request)
        flight = self._flight = Flight(keeps_all=True)
        heard = []

        def take(event: LoadEvent) -> None:
            if isinstance(event, Sent):
                self._supervisor.count(event.request)
                flight.add(event)
            elif isinstance(event, Ended):
                heard.append(Heard(flight.end(event).request, event.record, event.flaws, event.text))
                if event.record.outcome not in _HARMLESS:
                    engine.stop()

        trial = Trial(phase=RERUN, concurrency=max(1, min(level, len(requests))), requests=len(requests))
        script = Script(tuple(replace(request, at=0.0, ceiling=None) for request in requests))
        engine = Engine(self._job, self._supervisor.http, script, trial, take)
        await engine.run()
        for each in heard:
            if each.record.outcome not in _HARMLESS:
                raise Adjourned(each.request, each.record)
            if each.record.outcome in REFUSED:
                self._supervisor.on_failed(each)
        return [each for each in heard if each.record.outcome == "ok"]

    def scene_of(self, record: Record) -> Scene | None:
        """If it was of the last load."""
        if any(seen.record is record for seen in self._flight.ended()):
            return self._flight.around(record)
        return None

    def _count(self, request: Request) -> None:
        self.sent += 1
        self._spend(request)
