"""A response's bytes into an answer and an outcome."""

import msgspec

from loadgen.model import Api, Request
from loadgen.protocols.faults import Fault, fault_in_body, is_quota, outcome_of
from loadgen.protocols.openai import OpenAiAnswer
from loadgen.protocols.sse import SseDecoder
from loadgen.protocols.triton import TritonAnswer
from loadgen.text import estimate_tokens

_ERROR_KEPT = 64 << 10
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
_ABORTS = ("abort", "cancel", "timeout", "timed_out")


class Reader:
    """Feed it the status and the body. `gave_up` says that reading on is pointless."""

    def __init__(self, api: Api, request: Request, event_limit: int = 32 << 20) -> None:
        self.request = request
        self.answer = TritonAnswer(request.body or b"{}") if api == "triton" else OpenAiAnswer()
        self.status = 0
        self.streamed = False
        self.gave_up = False
        self._sse = SseDecoder()
        self._whole = bytearray()
        self._whole_at = 0.0
        self._malformed: str | None = None
        self._foreign = b""
        self._event_limit = event_limit
        self._chunk_limit = max(50_000, 16 * (request.output_tokens or 65_536))

    def feed(self, data: bytes, at: float) -> None:
        if self.gave_up:
            return
        if not self.streamed:
            self._hold(data, at)
            return
        try:
            # Nearly every read is exactly one event. If it is more, it is not valid JSON.
            taken = (
                data[:7] == b"data: {" and data[-2:] == b"\n\n" and self._sse.idle and self.answer.read(data[6:], at)
            )
        except _UNREADABLE:
            taken = False
        if not taken:
            for event, is_error in self._sse.feed(data):
                self._read(event, at, is_error)
            if self._sse.held > self._event_limit:
                self._give_up(f"one event is larger than {self._event_limit >> 20} MB")
        if self.answer.chunks > self._chunk_limit:
            self._give_up(f"the answer ran past {self._chunk_limit:,} chunks, far beyond its token limit")

    def _hold(self, data: bytes, at: float) -> None:
        """Content types mislead too, so the first byte decides between a stream and one body."""
        self._whole += data
        self._whole_at = at
        if self.status >= 300:
            self.gave_up = len(self._whole) > _ERROR_KEPT
        elif len(self._whole) > self._event_limit:
            self._give_up(f"the body is larger than {self._event_limit >> 20} MB")
        elif self._whole[:4096].lstrip(b"\xef\xbb\xbf \t\r\n")[:1] not in b"{[<":
            held, self._whole, self.streamed = bytes(self._whole), bytearray(), True
            self.feed(held.lstrip(b"\xef\xbb\xbf"), at)

    def _read(self, data: bytes, at: float, is_error: bool = False) -> None:
        if is_error:
            self.answer.fault = self.answer.fault or fault_in_body(data)
            return
        try:
            if not self.answer.read(data, at):
                self._foreign = self._foreign or data[:500]
        except _UNREADABLE:
            self._malformed = self._malformed or f"not the protocol: {data[:500].decode(errors='replace').strip()}"

    def _give_up(self, why: str) -> None:
        self._malformed, self.gave_up = self._malformed or why, True
        self._whole, self._sse = bytearray(), SseDecoder()

    def outcome(self, cut: tuple[str, str] | None, honours_length: bool = False) -> tuple[str, str | None]:
        """The outcome and its message. `cut` is the same pair for an exchange that did not end cleanly."""
        answer = self.answer
        if self.status >= 400:
            answer.fault = fault_in_body(bytes(self._whole[:_ERROR_KEPT]))
        elif self.status >= 300:
            return "malformed", f"HTTP {self.status}: redirects are not followed"
        elif not cut:
            self._flush()
        if fault := answer.fault:
            return outcome_of(fault, self.status), fault.message or f"HTTP {self.status} with no body"
        if self._malformed:
            return "malformed", self._malformed
        if cut and not (answer.finish and answer.needs_finish):
            return cut
        return self._ending(honours_length)

    def _flush(self) -> None:
        if body := bytes(self._whole).removeprefix(b"\xef\xbb\xbf").strip():
            self._read(body, self._whole_at)
        malformed = self._malformed
        for event, is_error in self._sse.flush():
            self._read(event, self.answer.progress_at or self._whole_at, is_error)
            if self._malformed and not malformed:  # half an event: the stream was cut, not garbled
                self._malformed, self.answer.needs_finish = None, True

    def _ending(self, honours_length: bool) -> tuple[str, str | None]:
        answer, finish = self.answer, (self.answer.finish or "").lower()
        if "error" in finish:
            return "server_error", f"the answer ended with finish reason {finish!r}"
        if finish.startswith(_ABORTS):
            return "truncated", f"the answer ended with finish reason {finish!r}"
        if not finish and not answer.stamps:
            if stray := self._sse.junk or self._foreign:
                return "malformed", f"not the protocol: {stray.decode(errors='replace')}"
            return "empty", "the answer has no tokens and no finish reason"
        if not finish and answer.needs_finish:
            return "truncated", "the answer ended with no finish reason"
        asked = self.request.output_tokens
        if honours_length and self.request.forced and asked and self._clearly_fewer(asked):
            return "truncated", f"the answer has {self.output_tokens()} of {asked} forced tokens"
        return "ok", None

    def _clearly_fewer(self, asked: int) -> bool:
        if self.answer.output_tokens:
            return self.answer.output_tokens < 0.9 * asked - 2
        return max(self.output_tokens(), len(self.answer.text) / 4) < 0.6 * asked - 2

    def output_tokens(self) -> int:
        return self.answer.output_tokens or max(self.answer.chunks, estimate_tokens(self.text()))

    def text(self) -> str:
        return self.answer.text.decode(errors="replace")

    def hit_quota(self) -> bool:
        return is_quota(self.answer.fault or Fault(""), self.status)
