"""Send one trial. A closed loop or a schedule says when each request leaves."""

import math
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup

from loadgen.load.batching import DeferredRecords
from loadgen.load.exchange import Exchange
from loadgen.load.loops import ClosedLoop, Schedule, ThinkingLoop
from loadgen.load.machine import Monitor, collect_garbage, manual_collection, raise_descriptor_limit
from loadgen.load.measure import Sender
from loadgen.load.supply import Canaries, Clock, ReadAhead, Supply, Ticket
from loadgen.model.answers import ClientLagSample, LoadEvent
from loadgen.model.endpoint import Job
from loadgen.model.record import BROKEN, SILENT, Record
from loadgen.model.request import Request, Source
from loadgen.model.trial import Trial
from loadgen.net.client import Http
from loadgen.protocols.bodies import encode, hang_up_delay
from loadgen.workload.synthetic import Conversation, in_batches

_REFUSALS = BROKEN | {"throttled"}
_BACK_OFF_S = 0.1  # after a refusal that names no wait, so that a dead server is not hammered
_LAST_READ_S = 0.05  # before a cut-off, so that no error still lies unread
_OWN_VERDICT_S = 0.25  # in which the stream that stalled last is still given up by its own timer
_READ_AHEAD_S = 0.001  # of each tick; any longer would show in the tokens' times


class _Turn(NamedTuple):
    exchange: Exchange
    record: Record | None  # None while its report is put off, as only a good one's is

    @property
    def outcome(self) -> str:
        return self.record.outcome if self.record else "ok"


class Engine:
    """It is told when to stop, and judges nothing."""

    def __init__(self, job: Job, http: Http, source: Source, trial: Trial, emit: Callable[[LoadEvent], None]) -> None:
        self._job = job
        self._trial = trial
        self._deferred = DeferredRecords(emit, lambda: http.is_rushed)
        self._emit = emit = self._deferred.emit
        self._sender = Sender(job, http, emit, trial.number, job.batches_in(trial.phase))
        self._clock = Clock()
        requests = in_batches(source, job.dialect).requests(trial.first_index, trial.part, trial.parts)
        self._supply = Supply(ReadAhead(requests, job.dialect), trial, self._clock, emit)
        self._width = trial.share(trial.concurrency or trial.max_in_flight)
        self._canaries = Canaries(job.canaries, trial)
        self._think = job.think_in(trial.phase)
        self._most_open = 0
        self._saw_silence = False

    def stop(self) -> None:
        """Send no more, and let what is in flight finish."""
        self._clock.stop()
        self._supply.close()
        for exchange in self._sender.open:
            if not exchange.sent:
                exchange.hang_up()

    def abort(self) -> None:
        """Send no more, and hang up on what is in flight."""
        self.stop()
        for exchange in self._sender.open:
            exchange.hang_up()

    def advanced_at(self) -> float:
        """When any request last got a token."""
        return self._sender.advanced_at()

    async def run(self, start: Callable[[], Awaitable[float]] | None = None) -> None:
        """`start` is awaited once the opening burst is built and connected, and gives the time zero."""
        raise_descriptor_limit(self._width)
        try:
            with manual_collection():
                await self._run(start or _at_once)
        finally:
            self._deferred.finish()
            self._sender.http.close_idle()

    async def _run(self, start: Callable[[], Awaitable[float]]) -> None:
        monitor = Monitor(self._lag_sample, self._on_tick)
        async with anyio.create_task_group() as background:
            async with anyio.create_task_group() as tasks:
                pacing = self._pacing(tasks)
                for ticket in await pacing.prepare():
                    await ticket.ready.wait()
                self._clock.start = await start()
                self._sender.http.transport.waited_s = 0.0
                self._sender.pressure.read_by = self._cut_off() - _LAST_READ_S
                background.start_soon(monitor.run, self._clock.start)
                background.start_soon(self._deferred.run)
                await pacing.run()
            background.cancel_scope.cancel()

    def _pacing(self, tasks: TaskGroup) -> ClosedLoop | ThinkingLoop | Schedule:
        if self._trial.concurrency and self._think:
            seed = self._job.seed
            return ThinkingLoop(self._trial, self._think, seed, self._supply, self._clock, self._converse, tasks)
        if self._trial.concurrency:
            return ClosedLoop(self._width, self._supply, self._clock, self._converse, tasks)
        return Schedule(self._trial, self._job.seed, self._supply, self._clock, self._converse, tasks, self._emit)

    async def _converse(self, request: Request, ticket: Ticket | None) -> float:
        """Send a request and its later turns. Gives the seconds to leave the server alone afterwards."""
        try:
            turn = await self._send(request, ticket)
            if turn is not None and request.follow_ups:
                turn = await self._follow_up(request, turn)
            if turn is not None and turn.outcome == "ok":
                await self._send_canary(request)
        finally:
            if ticket is not None:
                ticket.end()
        if turn is None or turn.outcome not in _REFUSALS:
            return 0.0
        return turn.exchange.retry_after or _BACK_OFF_S

    async def _send_canary(self, after: Request) -> None:
        canary = self._canaries.after(after)
        if canary and not self._clock.stopping and self._supply.claim_turn():
            await self._send(canary, None)

    async def _follow_up(self, first: Request, turn: _Turn) -> _Turn | None:
        """Go on for as long as the answers are good. Gives the last turn."""
        conversation = Conversation(first, self._job.calibration)
        for number, follow_up in enumerate(first.follow_ups, 1):
            if turn.record is None or turn.outcome != "ok":
                break
            pause_s = follow_up.delay_s or self._think_s(first, number)
            if self._outlasts_schedule(pause_s):
                break
            await self._supply.wait_for_turn(pause_s)
            if self._clock.stopping or not self._supply.claim_turn():
                break
            request = conversation.next_turn(follow_up, turn.exchange.reader.answer.first, turn.record)
            answered = await self._send(request, None)
            if answered is None:
                return None
            turn = answered
        return turn

    def _think_s(self, first: Request, turn: int) -> float:
        return self._think.pause(self._job.seed, first.index, turn) if self._think else 0.0

    def _outlasts_schedule(self, pause_s: float) -> bool:
        """Nothing stops an open loop at its end, so a user who would still be thinking then leaves now."""
        if not self._think or self._trial.concurrency:
            return False
        return monotonic() + pause_s >= self._end()

    async def _send(self, request: Request, ticket: Ticket | None) -> _Turn | None:
        """None if the trial is stopping."""
        is_alone = not (request.follow_ups or request.turn)  # a later turn is built from the record of the last
        request = encode(request, self._job.dialect)
        request.hang_up_s = hang_up_delay(request, self._job.calibration)
        if self._clock.stopping:
            return None
        peers = self._trial.concurrency or len(self._sender.open) + 1
        if ticket is None:
            exchange = Exchange(self._sender, request, None, peers)
        else:
            exchange = Exchange(self._sender, request, ticket.wait, peers)
            ticket.exchange = exchange
        ending = await exchange.carry()
        if ending.outcome == "ok" and is_alone and self._sender.pressure.is_on:
            self._deferred.put_off(exchange.report)
            return _Turn(exchange, None)
        return self._report(exchange)

    def _report(self, exchange: Exchange) -> _Turn:
        ended = exchange.report()
        outcome = ended.record.outcome
        if exchange.sent or outcome != "cancelled":
            self._emit(ended)
        if outcome not in ("ok", "cancelled"):
            self._deferred.hurry()
        if outcome in SILENT:
            self._saw_silence = True
        return _Turn(exchange, ended.record)

    def _lag_sample(self, lag_sample: ClientLagSample) -> None:
        transport = self._sender.http.transport
        lag_sample.waited_s = round(transport.waited_s, 3)
        transport.waited_s = 0.0
        lag_sample.kernel_clock = transport.has_kernel_clock
        lag_sample.batched = self._sender.pressure.has_batched
        self._emit(lag_sample)

    def _on_tick(self, now: float) -> None:
        self._keep_time(now)
        self._sender.pressure.look(now)
        if self._waits_in_vain(now):
            self.abort()
        self._most_open = max(self._most_open, len(self._sender.open))
        collect_garbage(self._most_open)
        if self._trial.concurrency and not self._clock.stopping:
            self._supply.read_ahead(self._width, until=now + _READ_AHEAD_S)

    def _keep_time(self, now: float) -> None:
        """A schedule ends by itself, so only a closed loop is stopped. The grace holds for both."""
        if now >= self._end() and self._trial.concurrency and not self._clock.stopping:
            self.stop()
        if now >= self._cut_off():
            self._sender.http.catch_up()
            self.abort()

    def _end(self) -> float:
        return self._clock.start + (self._trial.duration or math.inf)

    def _cut_off(self) -> float:
        return math.inf if self._trial.grace is None else self._end() + self._trial.grace

    def _waits_in_vain(self, now: float) -> bool:
        """A server that has hung will not answer those still waiting for their first token either."""
        if not (self._saw_silence and self._clock.stopping):
            return False
        return now - self._sender.advanced_at() > self._job.timeouts.stall + _OWN_VERDICT_S


async def _at_once() -> float:
    return monotonic()
