"""Send one wave, and give up on it when the server has fallen silent."""

from collections.abc import Callable, Sequence
from time import monotonic

import anyio
from msgspec.structs import replace

from loadgen.load.engine import Engine
from loadgen.model.answers import Heard
from loadgen.model.job import Job
from loadgen.model.request import Request
from loadgen.model.traffic import Ended, LoadEvent, Sent
from loadgen.model.trial import Phase, Trial
from loadgen.net.client import Http
from loadgen.protocols.table import protocol_named
from loadgen.search.hunt.grounds import Answers, Patience
from loadgen.store.flight import Flight
from loadgen.workload.recorded import Script

_EPISODE = Phase("episode", recorded=True)  # it is never stored
_LOOK_S = 0.1
# A record's error is data that signatures are made from, so it holds no figure.
SILENCES = {
    "timeout": "no answer for far longer than the work could take",
    "stalled": "the stream gave no token for far longer than the work could take",
}


class WaveSending:
    def __init__(
        self,
        job: Job,
        http: Http,
        requests: Sequence[Request],
        on_sent: Callable[[Request], None],
        on_ended: Callable[[Heard], None],
    ) -> None:
        self._on_ended = on_ended
        self._gives_finish_reason = protocol_named(job.dialect.api).gives_finish_reason
        self._requests = requests
        self._on_sent = on_sent
        self._flight = Flight()
        self._heard: dict[int, Heard] = {}
        self._event_at = monotonic()
        self._longest_silence_s = 0.0
        self._hung = False
        trial = Trial(phase=_EPISODE, requests=len(requests), max_in_flight=len(requests))
        script = Script(tuple(replace(request, waits=False) for request in requests))
        self._engine = Engine(job, http, script, trial, self._take)

    async def run(self, patience: Patience) -> Answers:
        began = monotonic()
        async with anyio.create_task_group() as group:
            group.start_soon(self._watch, patience, began)
            await self._engine.run()
            group.cancel_scope.cancel()
        heard = [self._heard[place] for place in sorted(self._heard)]
        return Answers(heard, monotonic() - began, self._longest_silence_s)

    def _take(self, event: LoadEvent) -> None:
        if isinstance(event, Sent):
            self._flight.add(event)
            self._on_sent(event.request)
        elif isinstance(event, Ended):
            record = event.record
            self._flight.end(event)
            if self._hung and record.outcome == "cancelled":
                record.outcome = record.silent_outcome
                record.error = SILENCES[record.outcome]
            heard = Heard(self._requests[record.index], record, event.flaws, event.text)
            if record.outcome == "empty" and not self._gives_finish_reason:
                heard = _as_suspect(heard)
            self._heard[record.index] = heard
            self._on_ended(heard)
        else:
            return
        self._event_at = monotonic()

    async def _watch(self, patience: Patience, began: float) -> None:
        """Silence is counted in looks, so that time for which this process was held up is not."""
        silent_s = 0.0
        while monotonic() - began < patience.total_s or silent_s:
            looked = monotonic()
            await anyio.sleep(_LOOK_S)
            waiting = [entry.seen.request for entry in self._flight.open.values()]
            if not waiting or max(self._event_at, self._engine.advanced_at()) > looked:
                silent_s = 0.0
                continue
            silent_s += _LOOK_S
            self._longest_silence_s = max(self._longest_silence_s, silent_s)
            if silent_s > patience.silence_s(waiting):
                self._hung = True
                break
        self._engine.abort()


def _as_suspect(heard: Heard) -> Heard:
    """Where answers have no finish reason, a model that says nothing cannot be told from a stream that is lost."""
    record = replace(heard.record, outcome="ok", error=None, check=None, headers=None)
    return heard._replace(record=record, flaws={"empty": heard.record.said})
