"""The response headers that say who answered, and that match a request with a log."""

import re
from collections.abc import Callable

from loadgen.text import one_line

_MOST_KEPT = 12
_NAME_WIDTH = 60
_VALUE_WIDTH = 200
# Only what is known to be harmless is kept. When there are too many, the earlier patterns win.
_TELLING = (
    re.compile(r"server|via"),
    re.compile(r".*(request|req|trace|correlation|call|unique)[-_]?id|traceparent|cf-ray|x-amz-cf-id|x-azure-ref"),
    re.compile(r"x-cloud-trace-context|retry-after|proxy-status|x-served-by|x-amzn-errortype"),
    re.compile(r"x-envoy-(upstream-service-time|ratelimited|overloaded)|x-litellm-(version|model-id)"),
)
_PRIVATE = re.compile("key|token|secret|passw|auth|sig|credential|cookie|session")


def telling_headers(headers: dict[bytes, bytes], redact: Callable[[str], str]) -> dict[str, str] | None:
    named = {name.decode("latin-1"): value for name, value in headers.items() if len(name) <= _NAME_WIDTH}
    telling = [name for pattern in _TELLING for name in named if pattern.fullmatch(name)]
    kept = [name for name in telling if not _PRIVATE.search(name)][:_MOST_KEPT]
    return {
        one_line(redact(name)): one_line(redact(named[name].decode("latin-1")), _VALUE_WIDTH) for name in kept
    } or None
