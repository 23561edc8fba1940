"""Splits the bytes of a stream into events: server-sent events, lines of JSON, or plain reads."""

from typing import Protocol

from msgspec import Struct

_FIELDS = (b":", b"id:", b"retry:")
_JUNK_BYTES = 500  # enough of a stray line to show what it is
_LINE_OVERHEAD = 40  # the memory that a held line takes, however short it is


class Event(Struct, gc=False):
    data: bytes
    name: bytes = b""  # empty for the usual kind, "message"


class Decoder(Protocol):
    """Turns the reads of one stream into events, however the bytes are split."""

    held: int  # bytes of the event being read
    idle: bool  # it is between two server-sent events, so a read of whole events can bypass it
    junk: bytes  # the first line that did not fit the framing

    def feed(self, chunk: bytes) -> list[Event]:
        """Return the events that this chunk completes."""

    def flush(self) -> list[Event]:
        """Return the event that the stream ended in the middle of, if any."""


class SseDecoder:
    """Decodes server-sent events. Only CR and LF end a line, since a JSON string may hold a raw U+2028."""

    def __init__(self) -> None:
        self.held = 0  # bytes of the event being read
        self.idle = True  # between two events
        self.junk = b""  # the first line that was not SSE
        self._line = bytearray()
        self._data: list[bytes] = []
        self._name = b""
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[Event]:
        if self._after_cr:  # a CRLF may be split between two chunks
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = chunk.split(b"\n")
        if lines and self._line:  # the first ends a line that an earlier chunk began
            self.held -= len(self._line)
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        events = []
        for line in lines:
            if line:
                self._read(line)
                continue
            if data := b"\n".join(self._data).strip():
                events.append(Event(data, self._name))
            self._data = []
            self._name = b""
            self.held = 0
        self._line += rest
        self.held += len(rest)
        self.idle = not (self.held or self._name or self._after_cr)
        return events

    def flush(self) -> list[Event]:
        self._after_cr = False
        return [] if self.idle else self.feed(b"\n\n")

    def _read(self, line: bytes) -> None:
        if line.startswith(b"data:"):
            data = line[5:]
        elif line.startswith(b"error:"):  # older llama.cpp
            data = line[6:]
            self._name = b"error"
        elif line.startswith(b"{"):  # an error body written into a stream that had begun
            data = line
        elif line.startswith(b"event:"):
            name = line[6:].strip()
            self._name = b"" if name == b"message" else name
            return
        else:
            if not line.startswith(_FIELDS) and not self.junk:
                self.junk = line[:_JUNK_BYTES]
            return
        self._data.append(data)
        self.held += len(data) + _LINE_OVERHEAD


class LineDecoder:
    """Decodes a stream that has one JSON value on each line."""

    idle = False
    junk = b""

    def __init__(self) -> None:
        self.held = 0
        self._line = bytearray()

    def feed(self, chunk: bytes) -> list[Event]:
        *lines, rest = chunk.split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        self.held = len(self._line)
        return [Event(line) for line in map(bytes.strip, lines) if line]

    def flush(self) -> list[Event]:
        return self.feed(b"\n")


class PlainDecoder:
    """Treats each read as an event, for a stream with no framing."""

    held = 0
    idle = False
    junk = b""

    def feed(self, chunk: bytes) -> list[Event]:
        return [Event(chunk)]

    def flush(self) -> list[Event]:
        return []
