"""What an error says of the gateway in front of a server."""

import html
import re

from loadgen.text import one_line

_READ = 4000  # characters of an error
_NAME_WIDTH = 40
_PAGE = re.compile(r"\s*<(!doctype html|html|head|body|h1|center|title)\b", re.I)
_UNSEEN = re.compile(r"<(style|script)\b.*?(</\1\s*>|\Z)|<!--.*?(-->|\Z)", re.I | re.S)
_BREAK = re.compile(r"</?(title|h\d|p|div|br|hr|center|li|tr|body)\b[^<>]*>", re.I)
_TAG = re.compile(r"<[^<>]*(>|\Z)")  # a stored error may end in the middle of one
_TIMEOUT_STATUSES = (408, 504, 524)  # the last is Cloudflare's
_TIMEOUT = re.compile(r"time[d\s_-]*out|deadline", re.I)
_NO_UPSTREAM_STATUSES = (502, 521, 522, 523)
_NO_UPSTREAM = re.compile(
    r"bad gateway|upstream connect|no healthy|no server is available|connection ?(error|refused|failure)"
    r"|(cannot|failed to|unable to) connect",
    re.I,
)
_FULL = re.compile(r"queue|\bslots?\b|pending requests|concurren", re.I)
_RATE = re.compile(r"rate.?limit|too many requests", re.I)


def page_text(error: str) -> str:
    """An HTML error page as it reads. Any other error stays as it is."""
    if not _PAGE.match(error):
        return error
    pieces = _BREAK.sub("\0", _UNSEEN.sub("", error[:_READ])).split("\0")
    lines = (" ".join(html.unescape(_TAG.sub("", piece)).split()) for piece in pieces)
    once = dict.fromkeys(line for line in lines if line)  # the heading repeats the title
    return " · ".join(once) or "an HTML page with no text"


def says_timeout(status: int | None, error: str) -> bool:
    return status in _TIMEOUT_STATUSES or bool(_TIMEOUT.search(error[:_READ]))


def says_no_upstream(status: int | None, error: str) -> bool:
    """A gateway answered that it could not get through to the server behind it."""
    return status in _NO_UPSTREAM_STATUSES or bool(_NO_UPSTREAM.search(error[:_READ]))


def says_full(error: str) -> bool:
    """The refusal itself names a limit on requests in flight."""
    return bool(_FULL.search(error[:_READ]))


def says_rate_limit(status: int | None, error: str) -> bool:
    return (status == 429 or bool(_RATE.search(error[:_READ]))) and not says_full(error)


def is_gateways_own(status: int | None, error: str) -> bool:
    """A gateway also puts its name on the errors that it only passes on. A model's server sends none of these."""
    if not status or status < 400:
        return False
    return bool(_PAGE.match(error)) or status in _TIMEOUT_STATUSES or says_no_upstream(status, error)


def who_answered(headers: dict[str, str] | None) -> str | None:
    """The name that the response gave, without its version."""
    headers = headers or {}
    if any(name.startswith("x-litellm-") for name in headers):  # its Server header names only its web server
        return "LiteLLM"
    if server := headers.get("server"):
        return one_line(server.partition("/")[0], _NAME_WIDTH) or None
    hops = headers.get("via", "").rpartition(",")[2].split()  # as in "1.1 google"
    return one_line(hops[1].partition("/")[0], _NAME_WIDTH) if len(hops) > 1 else None
