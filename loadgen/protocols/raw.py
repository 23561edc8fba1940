"""Any other route. The user's body is sent as it is, and only the answer's status and framing are judged."""

import re

import msgspec
from msgspec.structs import replace

from loadgen.model.endpoint import Dialect, Framing
from loadgen.model.format import Json
from loadgen.model.request import Request
from loadgen.protocols.answer import Answer, decode_json
from loadgen.protocols.discovery import Discovery, Pages, Route, field, objects
from loadgen.protocols.faults import find_fault
from loadgen.protocols.framing import Decoder, LineDecoder, PlainDecoder, SseDecoder
from loadgen.protocols.protocol import Protocol

_SSE = re.compile(rb"(data|event|id|retry)?:")
_LONGEST_FIELD = len(b"event:")
_WHOLE_LINE = re.compile(rb"\{[^\n]*\}\r?\n\s*\{")  # and then another, which one JSON value never has


class Raw(Protocol):
    """Sends the user's body to a route that loadgen knows nothing about."""

    name = "raw"
    family = "raw"
    example_path = "/ANY"
    answers_with = "anything"
    chat_fields = frozenset()
    streams_by_route = True
    root_is_route = True

    def read_path(self, path: str) -> Route | None:
        return None  # any path could be meant, so only --api picks this protocol

    async def discover(self, pages: Pages, route: Route, model: str | None) -> Discovery:
        await pages.needed("/health")  # whatever it answers, the server is there
        return Discovery(Dialect(api=self.name, root=route.root or "/", model=model, stream=False))

    def for_body(self, dialect: Dialect, body: Json) -> Dialect:
        """Use the body for probes too, since nothing smaller is known to be valid."""
        return replace(dialect, required=body)

    def path(self, dialect: Dialect, stream: bool) -> str:
        return dialect.root

    def build(self, request: Request, dialect: Dialect, stream: bool) -> Json:
        return dialect.required

    def greedy(self, body: Json, dialect: Dialect) -> Json:
        return body

    def answer(self, request: Request, dialect: Dialect) -> Answer:
        return _Answer(request, dialect.framing)

    def having_read(self, dialect: Dialect, answer: Answer) -> Dialect:
        if dialect.framing or not isinstance(answer, _Answer):
            return dialect
        return replace(dialect, framing=answer.framing, stream=answer.is_stream)


class _Answer(Answer):
    """Reads an answer of unknown format, and expects the framing that the idle server used."""

    needs_finish = False

    def __init__(self, request: Request, idle_framing: Framing | None) -> None:
        super().__init__(request)
        self.framing: Framing = "nothing"
        self.is_stream = False
        self._idle_framing = idle_framing
        self._is_plain = False

    def decoder(self, opening: bytes) -> Decoder | None:
        if opening.startswith((b"{", b"[")):
            is_first_line = self._idle_framing == "lines" and opening.startswith(b"{")
            self.is_stream = is_first_line or bool(_WHOLE_LINE.match(opening))
            return LineDecoder() if self.is_stream else None
        if _SSE.match(opening):
            self.is_stream = True
            return SseDecoder()
        self._is_plain = len(opening) >= _LONGEST_FIELD
        return PlainDecoder() if self._is_plain else None

    def read(self, data: bytes, at: float) -> bool:
        if data == b"[DONE]":
            self.done = True
            self.framing = "done"
            return True
        event = self._decoded(data)
        is_json = event is not None
        if not is_json and self._idle_framing in ("json", "lines"):
            return False
        if is_json:
            for part in (event, field(event, "response"), *objects(event)):
                self.fail(find_fault(part))
        if self.framing == "nothing":
            self.framing = "other" if not is_json else "lines" if self.is_stream else "json"
        if not self.fault:
            self.add(self.first, "", at)
        return True

    def _decoded(self, data: bytes) -> object:
        """Decode an event, or return None if it is not meant as JSON. Plain text may open with a bracket too."""
        if self._is_plain or not data.startswith((b"{", b"[")):
            return None
        try:
            return decode_json(data)
        except msgspec.DecodeError:
            if self._idle_framing == "other" or (self._idle_framing is None and not data.startswith((b'{"', b"[{"))):
                return None
            raise

    def close(self, at: float) -> None:
        if self._idle_framing == "done" and not self.done:
            self.needs_finish = True
        if self._idle_framing in (None, "nothing") and self.framing == "nothing":
            self.first.stamps.append(at)
