"""Streams that are not server-sent events."""

from typing import Protocol

from loadgen.protocols.sse import Event


class Decoder(Protocol):
    held: int  # bytes of the event being read
    idle: bool  # a read that is one whole server-sent event needs no decoding
    junk: bytes  # the first line that had no place in it

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that this chunk finishes."""

    def flush(self) -> list[Event]:
        """The event that the stream ended in."""


class LineDecoder:
    """One JSON value a line."""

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
    """Bytes with no framing of their own. Each read is an event."""

    held = 0
    idle = False
    junk = b""

    def feed(self, chunk: bytes) -> list[Event]:
        return [Event(chunk)]

    def flush(self) -> list[Event]:
        return []
