"""The response headers that say who answered, and that match a request with a log."""

import re
from collections.abc import Callable

from loadgen.text import one_line

_TELLING = re.compile(rb"server|via|.*request-?id")


def telling_headers(headers: dict[bytes, bytes], redact: Callable[[str], str]) -> dict[str, str] | None:
    kept = {name: value for name, value in headers.items() if _TELLING.fullmatch(name)}
    return {
        one_line(name.decode("latin-1")): one_line(redact(value.decode("latin-1"))) for name, value in kept.items()
    } or None
