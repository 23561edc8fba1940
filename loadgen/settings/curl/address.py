"""Where a curl line goes: its path and query, at the host of the URL argument."""

import re
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from loadgen.errors import UsageError
from loadgen.masking import names_a_secret
from loadgen.protocols.address import parse_url, read_path
from loadgen.protocols.discovery import Route
from loadgen.protocols.table import RAW
from loadgen.settings.curl.line import unknown
from loadgen.settings.curl.quoting import HOLE

_URL = re.compile(r"(?:\w+://)?(?:(?P<login>[^/?#]*)@)?(?P<host>[^/?#]*)(?P<path>[^?#]*)\??(?P<query>[^#]*).*", re.S)
_MARKDOWN_LINK = re.compile(r"^<(.*)>$|^\[.*\]\((.*)\)$")
_AS_WRITTEN = "!$%&'()*+,/:;=?@[]"


class Written(NamedTuple):
    """A line's URL. Its host is only ever looked at for variables."""

    login: str | None
    host: str
    path: str
    query: str


def split_url(url: str) -> Written:
    url = _MARKDOWN_LINK.sub(r"\1\2", url.strip())
    parts = _URL.fullmatch(re.sub(r"\\(?=[][{}?=&])", "", url))  # browsers and zsh escape these
    assert parts
    return Written(parts["login"] and unquote(parts["login"]), parts["host"], parts["path"], parts["query"])


def joined(url: str, written: Written, key: str | None, said: list[str]) -> str:
    """Joining the result with the same line again changes nothing."""
    parse_url(url, RAW.name)  # refuses a host that is none
    url = url.strip().strip("'\"")
    own = urlsplit(url if "://" in url else f"http://{url}")
    own_path = own.path.rstrip("/")
    apis, route = _reading(own_path)
    if len(apis) == 1 and not _rest_after(own_path, written.path):  # it is a whole route
        path = own.path
    else:
        path = _under(own_path, written.path, route.prefix)
    if HOLE.search(path):
        raise unknown(path, "the path", "Write its value in its place, or give the whole route in the URL argument.")
    for name in HOLE.findall(written.host):
        said.append(f"The URL argument was used in place of the curl line's {name}.")
    path = quote(path, _AS_WRITTEN)
    if own_path and written.path and path != written.path:
        said.append(f"With the path of the URL argument, the curl line goes to {path}.")
    query = _query(own.query, written.query, key)
    origin = f"{own.scheme}://{own.netloc}" if "://" in url else own.netloc
    return f"{origin}{path}?{query}" if query else f"{origin}{path}"


def is_known(url: str) -> bool:
    """Whether some protocol has its route."""
    with suppress(UsageError):
        return bool(parse_url(url).apis)
    return False


def _reading(path: str) -> tuple[tuple[str, ...], Route]:
    try:
        return read_path(path)
    except UsageError:  # the route of an API that no protocol speaks
        return (RAW.name,), Route("", path)


def _under(own: str, path: str, prefix: str) -> str:
    """/v1 and /openai/v1/completions meet at v1. A gateway's own prefix just goes in front."""
    if own.endswith(path.rstrip("/")):
        return own + "/" if path.endswith("/") and path != "/" else own
    rest = _rest_after(own, path)
    if rest is not None:
        return own + rest
    goes_on = _reading(own + path)[1].prefix == prefix  # as /completions does from /v1, and /api/chat does not
    return (own if goes_on else prefix) + path


def _rest_after(own: str, path: str) -> str | None:
    """What follows in the line's path, where it has the last step of the user's."""
    found = re.search(rf"/{re.escape(own.rpartition('/')[2])}(?=/|$)", path) if own else None
    return path[found.end() :] if found else None


def _query(own: str, written: str, key: str | None) -> str:
    """What the user's URL names comes first."""
    pairs = [pair for pair in own.split("&") if pair]
    named = {pair.partition("=")[0] for pair in pairs}
    for pair in written.split("&"):
        name, _, value = pair.partition("=")
        if not pair or name in named:
            continue
        if key and HOLE.fullmatch(value) and names_a_secret(name):
            pair = f"{name}={quote(key, safe='')}"
        if HOLE.search(pair):
            raise unknown(pair, "the query", "Write its value in its place, or add that field to the URL argument.")
        pairs.append(quote(pair, _AS_WRITTEN))
    return "&".join(pairs)
