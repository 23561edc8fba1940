"""How a busy client saves CPU: it reads several tokens at a time, and writes records after it has sent again.

Most of a token's cost is its read. Batching needs the kernel's timestamps, so that a late read changes no timing.
Tokens that are read together all get the time of the last one. So only the middle of an answer is batched:
the first two tokens and the last are read as they come, which keeps TTFT, TPOT and latency exact.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from time import monotonic, process_time

from msgspec import Struct

from loadgen.model.answers import LoadEvent
from loadgen.model.endpoint import Calibration
from loadgen.model.request import BLOCK, CANARY, Request
from loadgen.net.stamped import ReadDelay
from loadgen.protocols.answer import Answer

# Batching starts once, for this long, there have been so many reads a second with this share of a core in use.
_WATCHED_S = 0.1
_MANY_READS = 10_000
_BUSY_CPU = 0.5

# One stream in this many is still read token by token, to measure the gaps between tokens.
SAMPLED_EVERY = 31  # a prime, so that every worker has its share

_LONGEST_WAIT_S = 0.23  # an error in a stream, or its early end, may go unnoticed for this long
_SHORTEST_WAIT_S = 0.008
_OPENING_TOKENS = 2  # these are read at once, for the time to the first token and the pace
_SPARE_TOKENS = 0.5  # the timer waits this much past the last token, whose bytes should have ended the wait
_SMALLEST_BATCH = 2  # tokens
_MOST_BYTES = 12 << 10  # far less than a socket holds, so that the server never has to wait
_UNKNOWN_END_SHARE = 0.02  # an answer that may end at any moment waits at most this share of its time so far
_FEWEST_EVENTS_SHARE = 0.9  # of the token limit. A few events are missing wherever a character spans tokens.

_LONGEST_DEFERRAL_S = 0.5  # outlasts a few thousand answers that end together. A kill can lose this much.
_SLICE_S = 0.001  # after writing records for this long, reads and sends get their turn


class BatchMode:
    """Decides whether a trial's streams are read in batches.

    Once on, it stays on for the trial. Otherwise the CPU that it saves would switch it off again.
    """

    def __init__(self, asked: bool | None, calibration: Calibration) -> None:
        """`asked` is True for always, False for never, and None for when it is needed."""
        self.is_on = bool(asked)
        self.is_allowed = asked is not False
        self.has_batched = False
        self.reads = 0  # since the last update
        self.read_by = math.inf  # no read waits past this, when the trial cancels its open requests
        # If so, counting the events of an answer with a forced length shows when it will end.
        self.can_predict_ends = calibration.honours_length and calibration.event_is_token
        self._updated_at = 0.0
        self._cpu_before = 0.0

    def update(self, now: float) -> None:
        """Switch batching on if this process has been busy with reads."""
        seconds = now - self._updated_at
        if self.is_on or not self.is_allowed or seconds < _WATCHED_S:
            return
        cpu = process_time()
        self.is_on = self.reads > _MANY_READS * seconds and cpu - self._cpu_before > _BUSY_CPU * seconds
        self.reads = 0
        self._updated_at = now
        self._cpu_before = cpu


class ReadPlanner:
    """Decides when one stream is read next."""

    def __init__(self, mode: BatchMode, request: Request, answer: Answer) -> None:
        self.may_delay = mode.is_allowed and _may_be_batched(request)
        self.read_by = 0.0  # no read waits past this, when the request's timeouts are next checked
        self.unread_until = 0.0
        self._mode = mode
        self._is_forced = request.forced and bool(request.stream)
        self._answer = answer
        self._chunks_read = 0

    def delay_after(self, size: int) -> ReadDelay | None:
        """Return how long the next read may wait, after a read of `size` bytes."""
        mode = self._mode
        answer = self._answer
        chunks = answer.chunks - self._chunks_read
        self._chunks_read = answer.chunks
        if not mode.is_on:
            mode.reads += 1
            return None
        wait_s = next_read_s(answer, self._is_forced and mode.can_predict_ends)
        if not (wait_s and chunks):
            return None
        mode.has_batched = True
        now = monotonic()
        self.unread_until = min(now + wait_s, self.read_by, mode.read_by)
        if self.unread_until <= now:
            return None
        # The server may speed up at any time. So the wait also ends once nearly all remaining bytes have come.
        token_size = size / (chunks + 1)  # on the low side, since the read may have held a ping or long words
        bytes_left = token_size * (answer.limit - answer.chunks)
        return ReadDelay(self.unread_until - now, min(_MOST_BYTES, math.ceil(bytes_left)))

    def check_prediction(self) -> None:
        """Learn from an ok answer. Under load, a server may begin to join tokens, or to end answers early."""
        if self._is_forced and self._answer.chunks + 1 < _FEWEST_EVENTS_SHARE * self._answer.limit:
            self._mode.can_predict_ends = False


def is_sampled(request: Request) -> bool:
    return request.index % BLOCK % SAMPLED_EVERY == 0


def _may_be_batched(request: Request) -> bool:
    """A planned disconnect or pause must come at its exact token, so such a request is never batched."""
    is_plain = request.hang_up_tokens is None and request.hang_up_s is None and not request.read_pause_s
    return bool(request.stream) and is_plain and request.kind != CANARY and not is_sampled(request)


def next_read_s(answer: Answer, ends_at_limit: bool) -> float:
    """Return how long the stream may stay unread.

    That is 0 while the model reasons, since the time of the first word after the reasoning would be lost.
    """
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
    if not ends_at_limit:  # an unread end would hold up this user's next request
        wait_s = min(wait_s, _UNKNOWN_END_SHARE * span_s)
    return wait_s if wait_s >= max(_SHORTEST_WAIT_S, _SMALLEST_BATCH * gap_s) else 0.0


class _Deferred(Struct):
    due: float
    make_event: Callable[[], LoadEvent]


class DeferredRecords:
    """Holds back the checks and records of ok answers while other users are waiting to send.

    All events keep their order, since the number of requests in flight is counted from it.
    """

    def __init__(self, emit: Callable[[LoadEvent], None], has_waiting_users: Callable[[], bool]) -> None:
        self._emit = emit
        self._has_waiting_users = has_waiting_users
        self._waiting: deque[_Deferred] = deque()
        self._is_urgent = False
        self._has_work = asyncio.Event()

    def defer(self, make_event: Callable[[], LoadEvent]) -> None:
        self._waiting.append(_Deferred(monotonic() + _LONGEST_DEFERRAL_S, make_event))
        self._has_work.set()

    def emit(self, event: LoadEvent) -> None:
        """Emit the event now, or after those that are deferred."""
        if self._waiting:
            self.defer(lambda: event)
        else:
            self._emit(event)

    def hurry(self) -> None:
        """Stop giving way to users, because a failure is waiting and may have to stop the trial."""
        self._is_urgent = bool(self._waiting)

    async def run(self) -> None:
        """Emit deferred events in quiet moments, until cancelled."""
        while True:
            await self._has_work.wait()
            await asyncio.sleep(0)
            slice_end = monotonic() + _SLICE_S
            while self._waiting and self._may_emit(slice_end):
                self._emit(self._waiting.popleft().make_event())
            if not self._waiting:
                self._is_urgent = False
                self._has_work.clear()

    def flush(self) -> None:
        while self._waiting:
            self._emit(self._waiting.popleft().make_event())

    def _may_emit(self, slice_end: float) -> bool:
        """An overdue event always goes. Otherwise the queue would grow without end on a full core."""
        now = monotonic()
        if now >= self._waiting[0].due:
            return True
        return now < slice_end and (self._is_urgent or not self._has_waiting_users())
