"""Standard streams that outlive their reader."""

import io
import os
import sys
from typing import Any, TextIO, cast


class _Forgiving(io.TextIOBase):
    """A closed terminal or a broken pipe must not end a run or change its exit code."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._tty = stream.isatty()

    @property
    def encoding(self) -> Any:  # type: ignore[override]
        return self._stream.encoding

    def isatty(self) -> bool:
        return self._tty

    def fileno(self) -> int:
        return self._stream.fileno()

    def write(self, text: str) -> int:
        printable = text.encode(self.encoding, "replace").decode(self.encoding)
        try:
            self._stream.write(printable)
            self._stream.flush()
        except OSError:
            # What is still buffered would fail again at exit, unless it has somewhere to go.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self._stream.fileno())
        return len(text)


def _forgiving(stream: TextIO | None) -> TextIO:
    if stream is None:  # it was closed before the program began
        stream = open(os.devnull, "w")  # noqa: SIM115
    return cast(TextIO, _Forgiving(stream))


def protect_streams() -> None:
    sys.stdout = _forgiving(sys.stdout)
    sys.stderr = _forgiving(sys.stderr)
