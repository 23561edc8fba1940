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
        try:
            self._stream.write(text.encode(self.encoding, "replace").decode(self.encoding))
            self._stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        return len(text)


def protect_streams() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115
        setattr(sys, name, cast(TextIO, _Forgiving(stream)))
