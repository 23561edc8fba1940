"""One request, from its send to its record."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from email.utils import parsedate_to_datetime
from itertools import pairwise
from time import monotonic

import anyio
import httpx

from loadgen.model import Ended, Job, LoadEvent, Record, Request, Sent
from loadgen.net.client import Http
from loadgen.net.transport import ClientLimit
from loadgen.protocols.content import content_warning
from loadgen.protocols.encode import route
from loadgen.protocols.faults import is_too_long
from loadgen.protocols.reader import Reader
from loadgen.text import Redactor, clip
from loadgen.units import show_duration
from loadgen.workload.prompts import markers_in

_LINGER_S = 2.0  # how long a finished answer may keep its stream open
_RETRY_AFTER_LIMIT_S = 600.0
_BUFFER_BUDGET = 256 << 20


class Sender:
    """What the exchanges of one trial share."""

    def __init__(self, job: Job, http: Http, emit: Callable[[LoadEvent], None], trial: int = 0) -> None:
        self.job, self.http, self.emit, self.trial = job, http, emit, trial
        self.redact = Redactor(job.target.secrets)
        self.open: set[Exchange] = set()
        self.last_ok_at = 0.0
        self._advanced = (0.0, 0.0)

    def advanced_at(self) -> float:
        """When any request last got a token."""
        if (now := monotonic()) - self._advanced[0] > 0.05:  # thousands may time out together
            times = [exchange.reader.answer.progress_at or 0.0 for exchange in self.open]
            self._advanced = now, max([self.last_ok_at, *times])
        return self._advanced[1]


class Exchange:
    def __init__(
        self, sender: Sender, request: Request, gate: Callable[[], Awaitable[None]] | None = None, peers: int = 1
    ) -> None:
        self.sender, self.request, self._gate = sender, request, gate
        self.intended: float | None = None
        # Memory for unfinished events is shared out, on top of what an honest answer can need.
        honest = 2 * len(request.body or b"") + 2048 * (request.output_tokens or 4096)
        limit = min(32 << 20, max(1 << 20, _BUFFER_BUDGET // peers)) + honest
        self.reader = Reader(sender.job.dialect.api, request, limit)
        self.retry_after = 0.0
        self.start = self._last_read = monotonic()
        self.sent = self._reused = self._resent = False
        self._cut: tuple[str, str] | None = None
        self._excuse: str | None = None
        self._scope = anyio.CancelScope()
        self._timer: asyncio.Handle | None = None

    async def run(self) -> Record:
        sender = self.sender
        sender.open.add(self)
        try:
            with self._scope:
                path = route(sender.job.dialect, bool(self.request.stream))
                await sender.http.send(path, self.request.body, self)
        except ClientLimit as error:
            self._cut = "client_error", str(error)
        except httpx.ConnectError as error:
            self._cut = "unreachable", str(error)
        except httpx.DecodingError as error:
            self._cut = "malformed", str(error)
        except httpx.HTTPError as error:
            self._cut = self._cut or ("disconnected", str(error) or "the connection broke")
        finally:
            sender.open.discard(self)
            if self._timer:
                self._timer.cancel()
        record = self._record()
        stamps = self.reader.answer.stamps if record.outcome == "ok" and record.ttft_ms is not None else ()
        gaps = [(later - earlier) * 1000 for earlier, later in pairwise(stamps)]
        if self.sent or record.outcome != "cancelled":
            sender.emit(Ended(record, gaps, None if self.sent else self.request))
        return record

    def hang_up(self, outcome: str = "cancelled", why: str = "loadgen hung up") -> None:
        self._cut = self._cut or (outcome, why)
        self._scope.cancel()

    async def ready(self) -> None:
        if self._gate:
            await self._gate()
        if self._cut:  # hung up on while it waited
            await anyio.sleep_forever()

    def on_sent(self, at: float, reused: bool, resent: bool) -> None:
        self.start, self._last_read, self._reused, self._resent = at, at, reused, resent
        if not self.sent:
            self.sent = True
            self.sender.emit(Sent(self.request, at - self.sender.job.origin))
            self._watch()

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.reader.status, self._last_read = status, monotonic()
        if asked := headers.get(b"retry-after"):
            self.retry_after = _seconds_until(asked.decode(errors="replace"))

    def on_body(self, data: bytes, at: float) -> None:
        reader, self._last_read = self.reader, at
        reader.feed(data, at)
        after = self.request.hang_up_tokens
        if reader.gave_up or (after is not None and reader.answer.chunks >= max(after, 1)):
            self.hang_up()

    def _deadline(self) -> tuple[float, str]:
        """The next limit to run out, and its name."""
        timeouts, answer = self.sender.job.timeouts, self.reader.answer
        limits = [(self.start + timeouts.total, "total")]
        if answer.done or answer.fault or self.reader.status >= 300:
            limits.append(((answer.progress_at or self._last_read) + _LINGER_S, "linger"))
        if answer.progress_at is not None:
            limits.append((answer.progress_at + timeouts.stall, "stall"))
        elif self.request.stream or "first_token" not in timeouts.defaults:
            limits.append((self.start + timeouts.first_token, "first_token"))
        if self.request.hang_up_s is not None:
            limits.append((self.start + self.request.hang_up_s, "hang_up"))
        return min(limits)

    def _watch(self, overdue: bool = False) -> None:
        """One lazy timer a request, so that a token costs no timer work."""
        loop, timeouts, now = asyncio.get_running_loop(), self.sender.job.timeouts, monotonic()
        deadline, name = self._deadline()
        if deadline > now:
            self._timer = loop.call_later(max(0.001, min(deadline - now, timeouts.stall, 5.0)), self._watch)
        elif name == "hang_up":
            self.hang_up()
        elif not overdue:
            # If loadgen itself was held up, the tokens are waiting in the socket. Read them first.
            self._timer = loop.call_later(0.02, self._watch, True)
        elif name == "linger":
            self.hang_up("truncated", "the answer ended with no finish reason")
        elif name == "stall":
            self.hang_up("stalled", f"the stream gave no token for {show_duration(timeouts.stall)}")
        else:
            if name in timeouts.defaults and now - self.sender.advanced_at() < timeouts.stall:
                self._excuse = "slow"
            what = "no first token" if name == "first_token" else "no complete answer"
            self.hang_up("timeout", f"{what} within {show_duration(getattr(timeouts, name))}")

    def _record(self) -> Record:
        job, request, reader, answer = self.sender.job, self.request, self.reader, self.reader.answer
        outcome, error = reader.outcome(self._cut, job.calibration.honours_length)
        warning = None
        if job.check_content and outcome in ("ok", "truncated"):
            text, body = reader.text(), request.body or b""
            if foreign := next((m for m in markers_in(job.seed, text) if m.encode() not in body), None):
                outcome, error = "corrupted", f'the answer holds another request\'s marker "{foreign}"'
            elif outcome == "ok":
                warning = content_warning(request, text, answer.finish)
        end = self._last_read if outcome == "ok" or not self._cut else monotonic()
        record = Record(
            trial=self.sender.trial,
            index=request.index,
            turn=request.turn,
            kind=request.kind,
            varied=request.varied,
            intended_s=None if self.intended is None else round(self.intended - job.origin, 6),
            start_s=round(self.start - job.origin, 6),
            end_s=round(end - job.origin, 6),
            outcome=outcome,
            status=reader.status or None,
            error=clip(self.sender.redact(error), 4000) if error and outcome != "cancelled" else None,
            excuse=self._excuse_for(outcome, error or ""),
            warning=warning and self.sender.redact(warning),
            finish_reason=answer.finish and clip(self.sender.redact(answer.finish), 100),
            stream=bool(request.stream),
            reused=self._reused,
            resent=self._resent,
            clipped=request.clipped,
            asked_input_tokens=request.input_tokens,
            asked_output_tokens=request.output_tokens,
            input_tokens=answer.input_tokens or request.input_tokens,
            output_tokens=reader.output_tokens(),
            cached_tokens=answer.cached_tokens,
            token_source="server" if answer.output_tokens else "estimate",
            latency_ms=round((end - self.start) * 1000, 3) if self.sent else None,
        )
        if outcome == "ok":
            self.sender.last_ok_at = end
        elif outcome in ("stalled", "timeout"):
            record.silent_s = round(end - (answer.progress_at or self.start), 3)
        if request.stream and job.dialect.decoupled and reader.streamed and answer.stamps:
            first, last = answer.stamps[0], answer.stamps[-1]
            record.ttft_ms = round((first - self.start) * 1000, 3)
            if answer.first_answer_at:
                record.first_answer_ms = round((answer.first_answer_at - self.start) * 1000, 3)
            if len(answer.stamps) > 1 and (tokens := record.output_tokens or 0) > 1:
                record.tpot_ms = round((last - first) * 1000 / (tokens - 1), 4)
        return record

    def _excuse_for(self, outcome: str, error: str) -> str | None:
        if outcome == "timeout":
            return self._excuse
        if self.reader.answer.fault and self.reader.hit_quota():
            return "quota"
        # The length of a user's own text is a guess. A length error that cites some other limit than the
        # window is not excused: that is what the mixed-batch bug looks like.
        calibration = self.sender.job.calibration
        if self.request.own_text and outcome == "rejected" and is_too_long(error):
            most = len(self.request.body or b"") + (self.request.output_tokens or 0)
            if not calibration.window_known or (str(calibration.window) in error and most > calibration.window):
                return "too_long"
        return None


def _seconds_until(retry_after: str) -> float:
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
        except ValueError:
            return 0.0
    return min(seconds, _RETRY_AFTER_LIMIT_S) if seconds > 0 else 0.0
