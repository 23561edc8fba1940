"""One request, from its send to its end."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from email.utils import parsedate_to_datetime
from time import monotonic
from typing import Literal

import anyio
import httpx

from loadgen.load.batching import SAMPLED_EVERY, Batches, is_sampled
from loadgen.load.measure import Course, Sender, check_answer, make_record, token_gaps
from loadgen.model.answers import Ended, Sent
from loadgen.model.record import OVERDUE, Record
from loadgen.model.request import Request
from loadgen.net.connection import SlowReader, Unfinished
from loadgen.net.transport import ClientLimit
from loadgen.protocols.bodies import route_of
from loadgen.protocols.reader import EVENT_LIMIT, UNFINISHED, Ending, Reader
from loadgen.units import show_duration

_LINGER_S = 2.0  # how long a finished answer may keep its stream open
_RETRY_AFTER_LIMIT_S = 600.0  # a server that asks for longer would stop the test
_LOOK_AGAIN_S = 5.0  # an answer's end brings its deadline forward, and no token resets the timer
_SHORTEST_WAIT_S = 0.001  # the event loop's clock is no finer
_LAST_READ_S = 0.02  # long enough for one pass of the event loop
_PAUSES_EXCUSED = 2  # a slow reader's own, and as long again for which TCP may have backed off meanwhile
# Memory for unfinished events is shared out, on top of what an honest answer can need.
_BUFFER_BUDGET = 256 << 20
_LEAST_BUFFER = 1 << 20
_BYTES_PER_TOKEN = 2048  # with the most logprobs that servers give
_USUAL_TOKENS = 4096  # for a request with no limit
_ECHOES = 2  # an answer may hold the prompt, escaped

_Deadline = Literal["total", "linger", "stall", "first_token", "hang_up"]


class Exchange:
    def __init__(
        self, sender: Sender, request: Request, gate: Callable[[], Awaitable[None]] | None = None, peers: int = 1
    ) -> None:
        self.sender = sender
        self.request = request
        self.reader = Reader(sender.job.endpoint, request, _buffer_limit(request, peers))
        self.intended: float | None = None
        self.retry_after = 0.0
        self.start = monotonic()
        self.sent = False
        self._gate = gate
        self._last_read = self.start
        self._reused = False
        self._resent = False
        self._cut: Ending | None = None
        self._slow = False
        self._batches = Batches(sender.pressure, request, self.reader.answer)
        self._scope = anyio.CancelScope()
        self._timer: asyncio.Handle | None = None
        self._read_on_at = 0.0  # when a slow reader's pause was over, if it came to one

    async def run(self) -> Ended:
        await self.carry()
        return self.report()

    async def carry(self) -> Ending:
        """How it ended, before any check of the answer."""
        sender = self.sender
        sender.open.add(self)
        try:
            await self._send()
        finally:
            sender.open.discard(self)
            if self._timer:
                self._timer.cancel()
        self._ending = self.reader.outcome(self._cut)
        self._end = monotonic() if self._cut and self._ending.outcome != "ok" else self._last_read
        if self._ending.outcome == "ok":
            sender.last_ok_at = max(sender.last_ok_at, self._last_read)
            self._batches.learn()
        return self._ending

    def report(self) -> Ended:
        sender = self.sender
        course = Course(
            intended=self.intended,
            start=self.start,
            end=self._end,
            sent=self.sent,
            reused=self._reused,
            resent=self._resent,
            ending=self._ending,
            slow=self._slow,
            unbatched=self._batches.chunks_before,
        )
        record = make_record(sender, self.reader, course)
        if self._read_on_at:
            self._discount_pause(record)
        flaws = check_answer(record, self.reader, sender)
        if not self.sent:
            return Ended(record, [], self.request)
        timed = record.outcome == "ok" and record.ttft_ms is not None and not self._read_on_at
        return Ended(record, self._gaps() if timed else [], flaws=flaws, text=self.reader.text() if flaws else "")

    def _gaps(self) -> list[float]:
        """Once there are batches, a sampled stream stands for those that are not."""
        if not self.sender.pressure.has_batched:
            return token_gaps(self.reader.answer)
        return token_gaps(self.reader.answer) * SAMPLED_EVERY if is_sampled(self.request) else []

    async def _send(self) -> None:
        dialect = self.sender.job.dialect
        path = route_of(self.request, dialect)
        pause_s = self.request.read_pause_s
        slow_reader = SlowReader(self, pause_s, self._has_begun) if pause_s else None
        patience = self._batches.patience if self._batches.are_allowed else None
        try:
            with self._scope:
                await self.sender.http.send(path, self.request.body, slow_reader or self, dialect, patience)
        except ClientLimit as error:
            self._cut = Ending("client_error", str(error))
        except httpx.ConnectError as error:
            self._cut = Ending("unreachable", str(error))
        except httpx.DecodingError as error:
            self._cut = Ending("malformed", str(error))
        except Unfinished as error:
            self._cut = Ending("truncated", str(error))
        except httpx.HTTPError as error:
            self._cut = self._cut or Ending("disconnected", str(error) or "the connection broke")
        if slow_reader:
            self._read_on_at = slow_reader.resumes_at

    def _has_begun(self) -> bool:
        """A stream may open long before its first token."""
        return self.reader.answer.progress_at is not None or not self.request.stream

    def _discount_pause(self, record: Record) -> None:
        """The times of tokens that waited in a buffer say nothing of the server."""
        record.tpot_ms = None
        record.bunched = False
        if record.silent_s:
            record.silent_s = min(record.silent_s, round(max(0.0, monotonic() - self._read_on_at), 3))

    def hang_up(self, outcome: str = "cancelled", why: str | None = None) -> None:
        if not self._cut:
            self._cut = Ending(outcome, why)
        self._scope.cancel()

    async def ready(self) -> None:
        if self._gate:
            await self._gate()
        if self._cut:  # hung up on while it waited
            await anyio.sleep_forever()

    def on_sent(self, at: float, reused: bool, resent: bool) -> None:
        self.start = at
        self._last_read = at
        self._reused = reused
        self._resent = resent
        if not self.sent:
            self.sent = True
            self.sender.emit(Sent(self.request, at - self.sender.job.origin))
            self._watch()

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.reader.status = status
        self.reader.headers = headers
        self._last_read = monotonic()
        if asked := headers.get(b"retry-after"):
            self.retry_after = _seconds_until(asked.decode(errors="replace"))

    def on_body(self, data: bytes, at: float) -> None:
        self._last_read = at
        reader = self.reader
        if at < self._batches.unread_until:
            self._batches.note_batch()
        reader.feed(data, at)
        after = self.request.hang_up_tokens
        if reader.gave_up or (after is not None and reader.answer.chunks >= max(after, 1)):
            self.hang_up()

    def _deadline(self) -> tuple[float, _Deadline]:
        """The next limit to run out, and its name."""
        timeouts = self.sender.job.timeouts
        answer = self.reader.answer
        limits: list[tuple[float, _Deadline]] = [(self.start + timeouts.total, "total")]
        if answer.done or answer.fault or self.reader.status >= 300:
            limits.append(((answer.progress_at or self._last_read) + _LINGER_S, "linger"))
        if answer.progress_at is not None:
            limits.append((answer.progress_at + timeouts.stall, "stall"))
        elif self.request.stream or "first_token" not in timeouts.defaults:
            limits.append((self.start + timeouts.first_token, "first_token"))
        if pause_s := self.request.read_pause_s:
            limits = [(at + _PAUSES_EXCUSED * pause_s, name) for at, name in limits]
        if self.request.hang_up_s is not None:
            limits.append((self.start + self.request.hang_up_s, "hang_up"))
        return min(limits)

    def _watch(self, overdue: bool = False) -> None:
        """One lazy timer a request, so that a token costs no timer work."""
        loop = asyncio.get_running_loop()
        if overdue:
            self.sender.http.catch_up()
        deadline, name = self._deadline()
        now = monotonic()
        left = deadline - now
        if left > 0:
            wait = min(left, self.sender.job.timeouts.stall, _LOOK_AGAIN_S)
            self._batches.read_by = now + wait
            self._timer = loop.call_later(max(_SHORTEST_WAIT_S, wait), self._watch)
        elif name == "hang_up":
            self.hang_up()
        elif overdue:
            self._give_up(name)
        else:
            # If loadgen itself was held up, the tokens are waiting in the socket. Read them first.
            self._timer = loop.call_later(_LAST_READ_S, self._watch, True)

    def _give_up(self, name: _Deadline) -> None:
        timeouts = self.sender.job.timeouts
        if name == "linger":
            self.hang_up(UNFINISHED.outcome, UNFINISHED.error)
        elif name == "stall":
            self.hang_up("stalled", f"the stream gave no token for {show_duration(timeouts.stall)}")
        else:
            # Nobody chose a default, so while other requests advance it shows only that the server is slow.
            self._slow = name in timeouts.defaults and monotonic() - self.sender.advanced_at() < timeouts.stall
            if name == "first_token":
                self.hang_up("timeout", f"no first token within {show_duration(timeouts.first_token)}")
            else:
                self.hang_up("timeout", f"{OVERDUE} within {show_duration(timeouts.total)}")


def _buffer_limit(request: Request, peers: int) -> int:
    honest = _ECHOES * len(request.body or b"") + _BYTES_PER_TOKEN * (request.output_tokens or _USUAL_TOKENS)
    return honest + min(EVENT_LIMIT, max(_LEAST_BUFFER, _BUFFER_BUDGET // peers))


def _seconds_until(retry_after: str) -> float:
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
        except ValueError:
            return 0.0
    return min(seconds, _RETRY_AFTER_LIMIT_S) if seconds > 0 else 0.0
