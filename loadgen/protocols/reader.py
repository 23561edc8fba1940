"""A response's bytes into an answer and an outcome."""

from typing import NamedTuple

import msgspec

from loadgen.model.request import Request
from loadgen.protocols.faults import fault_in_body, is_quota, outcome_of
from loadgen.protocols.sse import SseDecoder
from loadgen.protocols.table import protocol_named
from loadgen.text import estimate_tokens

EVENT_LIMIT = 32 << 20  # far above any honest event or body
_ERROR_KEPT = 64 << 10  # a gateway's error page may be endless too
_QUOTED = 500  # bytes of something unreadable that an error shows
_SNIFFED = 4096  # of leading white space, before the first byte decides
# An answer is endless once it has this many chunks for each token allowed, and this many in all.
_CHUNKS_PER_TOKEN = 16
_FEWEST_ENDLESS = 50_000
_UNLIMITED_TOKENS = 65_536
# A forced answer is short below this share of its length, less the slack. An estimate can be far off.
_COUNTED_SHARE = 0.9
_ESTIMATED_SHARE = 0.6
_SLACK_TOKENS = 2  # start and end tokens, which servers count in different ways
_BYTES_PER_TOKEN = 4  # for text with no spaces to count by
_BOM = b"\xef\xbb\xbf"
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
_ABORTS = ("abort", "cancel", "timeout", "timed_out")


class Ending(NamedTuple):
    outcome: str
    error: str | None = None


UNFINISHED = Ending("truncated", "the answer ended with no finish reason")


def falls_short(tokens: float, asked: int, counted: bool) -> bool:
    """Whether a forced answer is clearly shorter than asked. `counted`: by the server."""
    share = _COUNTED_SHARE if counted else _ESTIMATED_SHARE
    return tokens < share * asked - _SLACK_TOKENS


class Reader:
    """Feed it the status and the body. `gave_up` says that reading on is pointless."""

    def __init__(self, api: str, request: Request, event_limit: int = EVENT_LIMIT) -> None:
        self.request = request
        self.answer = protocol_named(api).answer(request)
        self.status = 0
        self.streamed = False
        self.gave_up = False
        self._sse = SseDecoder()
        self._whole = bytearray()
        self._whole_at = 0.0
        self._malformed: str | None = None
        self._foreign = b""
        self._event_limit = event_limit
        self._chunk_limit = max(_FEWEST_ENDLESS, _CHUNKS_PER_TOKEN * (request.output_tokens or _UNLIMITED_TOKENS))

    def feed(self, data: bytes, at: float) -> None:
        if self.gave_up:
            return
        if not self.streamed:
            self._hold(data, at)
            return
        try:
            # Nearly every read is exactly one event. If it is more, it is not valid JSON.
            whole = data[:7] == b"data: {" and data[-2:] == b"\n\n" and self._sse.idle
            taken = whole and self.answer.read(data[6:], at)
        except _UNREADABLE:
            taken = False
        if not taken:
            self._split(data, at)
        if self.answer.chunks > self._chunk_limit:
            self._give_up(f"the answer ran past {self._chunk_limit:,} chunks, far beyond its token limit")

    def _split(self, data: bytes, at: float) -> None:
        for event, is_error in self._sse.feed(data):
            self._read(event, at, is_error)
        if self._sse.held > self._event_limit:
            self._give_up(f"one event is larger than {self._event_limit >> 20} MB")

    def _hold(self, data: bytes, at: float) -> None:
        """Content types mislead too, so the first byte decides between a stream and one body."""
        self._whole += data
        self._whole_at = at
        if self.status >= 300:
            self.gave_up = len(self._whole) > _ERROR_KEPT
        elif len(self._whole) > self._event_limit:
            self._give_up(f"the body is larger than {self._event_limit >> 20} MB")
        elif self._whole[:_SNIFFED].lstrip(_BOM + b" \t\r\n")[:1] not in b"{[<":
            held = bytes(self._whole)
            self._whole = bytearray()
            self.streamed = True
            self.feed(held.lstrip(_BOM), at)

    def _read(self, data: bytes, at: float, is_error: bool = False) -> None:
        if is_error:
            self.answer.fail(fault_in_body(data))
            return
        try:
            if not self.answer.read(data, at) and not self._foreign:
                self._foreign = data[:_QUOTED]
        except _UNREADABLE:
            self._garble(f"not the protocol: {data[:_QUOTED].decode(errors='replace').strip()}")

    def _garble(self, why: str) -> None:
        if not self._malformed:
            self._malformed = why

    def _give_up(self, why: str) -> None:
        self._garble(why)
        self.gave_up = True
        self._whole = bytearray()
        self._sse = SseDecoder()

    def outcome(self, cut: Ending | None, honours_length: bool = False) -> Ending:
        """`cut` is how the exchange ended, if not cleanly."""
        answer = self.answer
        if self.status >= 400:
            answer.fault = fault_in_body(bytes(self._whole[:_ERROR_KEPT]))
        elif self.status >= 300:
            return Ending("malformed", f"HTTP {self.status}: redirects are not followed")
        elif not cut:
            self._flush()
        if fault := answer.fault:
            return Ending(outcome_of(fault, self.status), fault.message or f"HTTP {self.status} with no body")
        if self._malformed:
            return Ending("malformed", self._malformed)
        if cut and not (answer.finish and answer.needs_finish):
            return cut
        return self._ending(honours_length)

    def _flush(self) -> None:
        if body := bytes(self._whole).removeprefix(_BOM).strip():
            self._read(body, self._whole_at)
        was_malformed = self._malformed
        for event, is_error in self._sse.flush():
            self._read(event, self.answer.progress_at or self._whole_at, is_error)
        if self._malformed and not was_malformed:  # half an event: the stream was cut, not garbled
            self._malformed = None
            self.answer.needs_finish = True

    def _ending(self, honours_length: bool) -> Ending:
        finish = (self.answer.finish or "").lower()
        if "error" in finish:
            return Ending("server_error", f"the answer ended with finish reason {finish!r}")
        if finish.startswith(_ABORTS):
            return Ending("truncated", f"the answer ended with finish reason {finish!r}")
        if not finish:
            if not self.answer.stamps:
                return self._nothing()
            if self.answer.needs_finish:
                return UNFINISHED
        if honours_length and self._is_short():
            return Ending(
                "truncated", f"the answer has {self.output_tokens()} of {self.request.output_tokens} forced tokens"
            )
        return Ending("ok")

    def _nothing(self) -> Ending:
        if stray := self._sse.junk or self._foreign:
            return Ending("malformed", f"not the protocol: {stray.decode(errors='replace')}")
        return Ending("empty", "the answer has no tokens and no finish reason")

    def _is_short(self) -> bool:
        asked = self.request.output_tokens
        if not (self.request.forced and asked):
            return False
        if self.answer.output_tokens:
            return falls_short(self.answer.output_tokens, asked, counted=True)
        return falls_short(max(self.output_tokens(), len(self.answer.text) / _BYTES_PER_TOKEN), asked, counted=False)

    def output_tokens(self) -> int:
        return self.answer.output_tokens or max(self.answer.chunks, estimate_tokens(self.text()))

    def text(self) -> str:
        return self.answer.text.decode(errors="replace")

    def hit_quota(self) -> bool:
        return self.answer.fault is not None and is_quota(self.answer.fault, self.status)
