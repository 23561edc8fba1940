"""Under pressure, the middle of an answer is read several tokens at a time. Most of a token's cost is its read."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from time import monotonic, process_time
from typing import NamedTuple

from loadgen.model.answers import LoadEvent
from loadgen.model.endpoint import Calibration
from loadgen.model.request import BLOCK, CANARY, Request
from loadgen.net.stamped import Respite
from loadgen.protocols.answer import Answer

# Under pressure, the middle of an answer is read several tokens at a time. Most of a token's cost is its read.


_LONGEST_WAIT_S = 0.23  # for which an error in a stream, or its early end, may go unnoticed
SAMPLED_EVERY = 31  # streams, which are read token by token for their gaps. Prime, so that every worker has its share.
_OPENING_TOKENS = 2  # they give the first token's time, and the pace
_SPARE_TOKENS = 0.5  # the timer waits this much past the last, whose bytes should have ended the wait
_FEWEST_TOKENS = 2  # in a batch
_MOST_BYTES = 12 << 10  # far less than a socket holds, so that the server never has to wait
_SHORTEST_WAIT_S = 0.008
_BLIND_SHARE = 0.02  # of the time that an answer has run, where its end may come at any moment
_SEEN_SHARE = 0.9  # of its limit, in events. A few are missing wherever a character spans tokens.
# It is under pressure when, for this long, so many reads a second have come with this share of a core in use.
_WATCHED_S = 0.1
_MANY_READS = 10_000
_BUSY_CPU = 0.5


class Pressure:
    """Once on, it stays on for the trial, or the relief would switch it off again."""

    def __init__(self, asked: bool | None, idle: Calibration) -> None:
        """`asked`: always, never, or None for when it is needed."""
        self.is_on = bool(asked)
        self.is_allowed = asked is not False
        self.reads = 0
        self.has_batched = False
        self.read_by = math.inf  # when the trial hangs up on what is left
        self.sees_ends = idle.honours_length and idle.event_is_token  # of forced answers, by counting their events
        self._since = 0.0
        self._cpu_before = 0.0

    def look(self, now: float) -> None:
        seconds = now - self._since
        if self.is_on or not self.is_allowed or seconds < _WATCHED_S:
            return
        cpu = process_time()
        self.is_on = self.reads > _MANY_READS * seconds and cpu - self._cpu_before > _BUSY_CPU * seconds
        self.reads = 0
        self._since = now
        self._cpu_before = cpu


class Batches:
    """When one stream is read."""

    def __init__(self, pressure: Pressure, request: Request, answer: Answer) -> None:
        self.are_allowed = pressure.is_allowed and may_be_batched(request)
        self.read_by = 0.0  # when its deadlines are next looked at
        self.unread_until = 0.0
        self.chunks_before: int | None = None  # those that came before any lay unread
        self._pressure = pressure
        self._is_forced = request.forced and bool(request.stream)
        self._answer = answer
        self._chunks_read = 0

    def patience(self, size: int) -> Respite | None:
        """After a read of that many bytes."""
        pressure = self._pressure
        answer = self._answer
        chunks = answer.chunks - self._chunks_read
        self._chunks_read = answer.chunks
        if not pressure.is_on:
            pressure.reads += 1
            return None
        wait_s = next_read_s(answer, self._is_forced and pressure.sees_ends)
        if not (wait_s and chunks):
            return None
        pressure.has_batched = True
        now = monotonic()
        self.unread_until = min(now + wait_s, self.read_by, pressure.read_by)
        if self.unread_until <= now:
            return None
        # The pace may quicken at any time. The bytes that are left tell the end whatever it does.
        token_size = size / (chunks + 1)  # the read may also have held a ping, or long words
        bytes_left = token_size * (answer.limit - answer.chunks)
        return Respite(self.unread_until - now, min(_MOST_BYTES, math.ceil(bytes_left)))

    def note_batch(self) -> None:
        if self.chunks_before is None:
            self.chunks_before = self._answer.chunks

    def learn(self) -> None:
        """From a good answer. Under load, a server may begin to join tokens, or to end answers early."""
        if self._is_forced and self._answer.chunks + 1 < _SEEN_SHARE * self._answer.limit:
            self._pressure.sees_ends = False


def is_sampled(request: Request) -> bool:
    return request.index % BLOCK % SAMPLED_EVERY == 0


def may_be_batched(request: Request) -> bool:
    """A hang-up must come at its token."""
    is_plain = request.hang_up_tokens is None and request.hang_up_s is None and not request.read_pause_s
    return bool(request.stream) and is_plain and request.kind != CANARY and not is_sampled(request)


def next_read_s(answer: Answer, ends_at_limit: bool) -> float:
    """How long its stream may lie unread. Not while it reasons, or the time of its first word would be lost."""
    choice = answer.first
    stamps = choice.stamps
    if len(stamps) < _OPENING_TOKENS or choice.first_answer_at is None:
        return 0.0
    if choice.finish or answer.fault or len(answer.choices) > 1:
        return 0.0
    span_s = stamps[-1] - stamps[0]
    gap_s = span_s / (answer.chunks - 1)
    tokens = answer.limit - answer.chunks + _SPARE_TOKENS
    wait_s = min(_LONGEST_WAIT_S, tokens * gap_s)
    if not ends_at_limit:  # an end that lies unread holds up its user's next request
        wait_s = min(wait_s, _BLIND_SHARE * span_s)
    return wait_s if wait_s >= max(_SHORTEST_WAIT_S, _FEWEST_TOKENS * gap_s) else 0.0


# Reports that wait their turn. When many answers end together, their users send again before any is checked.


_LONGEST_DEFERRAL_S = 0.5  # outlasts a wave of a few thousand endings, and is all that a kill can lose
_SLICE_S = 0.001  # then reads and sends get their turn


class _Waiting(NamedTuple):
    due: float
    write: Callable[[], LoadEvent]


class DeferredRecords:
    """Events keep their order, since what was in flight is counted from it."""

    def __init__(self, emit: Callable[[LoadEvent], None], is_rushed: Callable[[], bool]) -> None:
        self._emit = emit
        self._is_rushed = is_rushed
        self._waiting: deque[_Waiting] = deque()
        self._is_urgent = False
        self._has_work = asyncio.Event()

    def put_off(self, write: Callable[[], LoadEvent]) -> None:
        self._waiting.append(_Waiting(monotonic() + _LONGEST_DEFERRAL_S, write))
        self._has_work.set()

    def emit(self, event: LoadEvent) -> None:
        if self._waiting:
            self.put_off(lambda: event)
        else:
            self._emit(event)

    def hurry(self) -> None:
        """For a failure, which may have to stop the trial."""
        self._is_urgent = bool(self._waiting)

    async def run(self) -> None:
        """Until cancelled."""
        while True:
            await self._has_work.wait()
            await asyncio.sleep(0)
            slice_end = monotonic() + _SLICE_S
            while self._waiting and self._is_time(slice_end):
                self._emit(self._waiting.popleft().write())
            if not self._waiting:
                self._is_urgent = False
                self._has_work.clear()

    def _is_time(self, slice_end: float) -> bool:
        """What is overdue goes whatever it takes, or a full core would let the pile grow without end."""
        now = monotonic()
        if now >= self._waiting[0].due:
            return True
        return now < slice_end and (self._is_urgent or not self._is_rushed())

    def finish(self) -> None:
        while self._waiting:
            self._emit(self._waiting.popleft().write())
