"""Standard streams that outlive their reader, and that tell when output was lost."""

import errno
import io
import os
import select
import sys
from typing import Any, TextIO, cast

from loadgen.load.machine import fill_closed_descriptors


class Forgiving(io.TextIOBase):
    """No failure to write ends a run. A reader that left is no error at all, while a full disk is kept in `lost`."""

    def __init__(self, stream: TextIO | None, descriptor: int) -> None:
        self._encoding = stream.encoding if stream else "utf-8"  # None if it was closed before the program began
        self._descriptor = descriptor
        self._tty = os.isatty(descriptor)
        self._given_up = False
        self.lost: OSError | None = None

    @property
    def encoding(self) -> Any:  # type: ignore[override]
        return self._encoding

    def isatty(self) -> bool:
        return self._tty

    def fileno(self) -> int:
        return self._descriptor

    def write(self, text: str) -> int:
        content = text.encode(self._encoding, "replace")
        try:
            if not self._given_up:
                self._write_all(memoryview(content))
        except OSError as error:
            self._given_up = True
            if not self._tty and error.errno not in (errno.EPIPE, errno.ECONNRESET):
                self.lost = error
        return len(text)

    def _write_all(self, rest: memoryview) -> None:
        """Python's own unbuffered streams drop what a short write leaves over."""
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])


def protect_streams() -> Forgiving:
    """Returns the new stdout."""
    fill_closed_descriptors()
    stdout = Forgiving(sys.stdout, 1)
    sys.stdout = cast(TextIO, stdout)
    sys.stderr = cast(TextIO, Forgiving(sys.stderr, 2))
    return stdout
