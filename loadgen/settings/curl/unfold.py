"""`--curl`, into a URL, headers and a body. What the user gives beside it comes first."""

from loadgen.errors import UsageError
from loadgen.model.format import Json
from loadgen.protocols.address import parse_url
from loadgen.protocols.table import RAW, protocol_of
from loadgen.settings.curl.address import is_known, joined, split_url
from loadgen.settings.curl.arguments import URL
from loadgen.settings.curl.body import body_of
from loadgen.settings.curl.headers import AUTHORIZATION, Headers, filled, headers_of
from loadgen.settings.curl.line import STANDARD_INPUT, Line, is_the_line, read_line
from loadgen.settings.curl.quoting import HOLE
from loadgen.settings.options import Settings
from loadgen.workload.body import Pasted

_SENT_RAW = "No protocol knows this request. With --api raw, only the status, framing and errors of answers are judged."
# A pasted line decides neither whom loadgen contacts, nor whom it trusts, nor which keys it reads from disk.
_LEFT_OUT = """
    --proxy --preproxy --socks4 --socks4a --socks5 --socks5-hostname --resolve --connect-to --unix-socket
    --insecure --cacert --capath --cert --netrc --netrc-file --aws-sigv4 --digest --ntlm --negotiate
"""


def with_curl(settings: Settings, usual_key: str | None) -> Settings:
    """`usual_key` is the environment's. It fills in a variable, but gives way to a key that the line spells out."""
    if settings.curl is None:
        return settings
    if settings.body:
        raise UsageError("--curl cannot be combined with --body.", "To send that file, write -d @FILE in the line.")
    line = read_line(settings.curl)
    said = _left_out(line)
    key = settings.api_key or usual_key
    written = split_url(line.values(URL)[0])
    url = joined(settings.url, written, key, said)
    theirs = _not_given(headers_of(line, written.login), settings, said)
    headers = {name: filled(name, value, key, said) for name, value in theirs.items()}
    text, fields = body_of(line, said)
    changes: dict[str, object] = {"url": url, "body": fields}
    if is_the_line(settings.curl):
        changes["curl"] = STANDARD_INPUT  # the option is stored
    if headers.get(AUTHORIZATION, "").startswith("Bearer "):
        changes["api_key"] = headers.pop(AUTHORIZATION).removeprefix("Bearer ").strip()
    if headers.get("content-type") == "application/json":  # loadgen says so anyway
        del headers["content-type"]
    if headers:
        changes["header"] = [*(f"{name}: {value}" for name, value in headers.items()), *settings.header]
    if settings.model and fields.get("model", settings.model) != settings.model:  # the line was for another server
        changes["param"] = {"model": settings.model} | settings.param
    if not settings.api and _is_foreign(url, written.path, fields):
        changes["api"] = RAW.name
        said.append(_SENT_RAW)
    return settings.but(**changes, pasted=Pasted(text, tuple(said)))


def _left_out(line: Line) -> list[str]:
    options = line.has(*_LEFT_OUT.split())
    if any("=" not in value for value in line.values("--cookie")):
        options.append("file of cookies")
    if not options:
        return []
    return [f"The curl line's {', '.join(options)} was left out. Only loadgen's own flags say how to connect."]


def _not_given(headers: Headers, settings: Settings, said: list[str]) -> Headers:
    given = {header.partition(":")[0].lower() for header in settings.header}
    if settings.api_key or parse_url(settings.url, RAW.name).login:
        given.add(AUTHORIZATION)
    for name in sorted(given & headers.keys()):
        if variable := HOLE.search(headers[name]):
            said.append(f"Your own {name} header was sent in place of the curl line's, which has {variable[1]}.")
    return {name: value for name, value in headers.items() if name not in given}


def _is_foreign(url: str, path: str, fields: Json) -> bool:
    """No protocol knows its body, or its route."""
    return not protocol_of(fields) or bool(path.strip("/") and not is_known(url))
