"""Server-sent events from bytes, however they are split."""

_FIELDS = (b":", b"event:", b"id:", b"retry:")


class SseDecoder:
    """Splits on CR and LF only: U+2028 and its kin may sit raw inside a JSON string."""

    def __init__(self) -> None:
        self.held = 0  # bytes of the event being read
        self.idle = True  # between two events
        self.junk = b""  # the first line that was not SSE
        self._line = bytearray()
        self._data: list[bytes] = []
        self._is_error = False
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[tuple[bytes, bool]]:
        """Each finished event's data, and whether the stream labelled it an error."""
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = chunk.split(b"\n")
        if lines and self._line:
            self.held -= len(self._line)
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        events = []
        for line in lines:
            if line:
                self._read(line)
                continue
            if data := b"\n".join(self._data).strip():
                events.append((data, self._is_error))
            self._data, self._is_error, self.held = [], False, 0
        self._line += rest
        self.held += len(rest)
        self.idle = not (self.held or self._is_error or self._after_cr)
        return events

    def flush(self) -> list[tuple[bytes, bool]]:
        """The event that the stream ended in, if it lacked its blank line."""
        self._after_cr = False
        return self.feed(b"\n\n")

    def _read(self, line: bytes) -> None:
        if line.startswith(b"data:"):
            data = line[5:]
        elif line.startswith(b"error:"):  # older llama.cpp
            data, self._is_error = line[6:], True
        elif line.startswith(b"{"):  # an error body written into a stream that had begun
            data = line
        else:
            if line.startswith(b"event:") and line[6:].strip() == b"error":
                self._is_error = True
            elif not line.startswith(_FIELDS) and not self.junk:
                self.junk = line[:500]
            return
        self._data.append(data)
        self.held += len(data) + 40  # with the cost of holding it
