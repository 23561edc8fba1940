"""Turns a curl line into the URL, headers and body of the settings. The user's own flags override the line.

The line often comes from someone else's bug report. It never chooses the host, and no part of it is run.
The functions here add what the user should know to their `notices` argument.
"""

import json
import re
from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from loadgen.config.curl.arguments import DATA, STANDARD_INPUT, URL, Line, is_the_line, needs_a_shell, read_line
from loadgen.config.curl.words import UNFILLED, unfilled
from loadgen.config.options import Settings
from loadgen.config.values import HEADER
from loadgen.errors import UsageError
from loadgen.masking import names_a_secret
from loadgen.model.format import Json
from loadgen.protocols.address import parse_url, read_path
from loadgen.protocols.discovery import Route
from loadgen.protocols.table import RAW, protocol_of
from loadgen.text import one_line
from loadgen.workload.body import LIMIT, Pasted
from loadgen.workload.textfile import read_text

_URL = re.compile(r"(?:\w+://)?(?:(?P<login>[^/?#]*)@)?(?P<host>[^/?#]*)(?P<path>[^?#]*)\??(?P<query>[^#]*).*", re.S)
_MARKDOWN_LINK = re.compile(r"^<(.*)>$|^\[.*\]\((.*)\)$")
_AS_WRITTEN = "!$%&'()*+,/:;=?@[]"

_OWN_INPUT = ("-", "/dev/stdin")
_DROP_LINE_BREAKS = ("--data", "--data-ascii")  # as curl does, from a file
_STRAIGHT = str.maketrans("“”„″\xa0", '"""" ')
_VARIABLE_HINT = "Write its value in its place, or save the body to a file and write -d @FILE."

Headers = dict[str, str]  # by their names in lower case
AUTHORIZATION = "authorization"
_COOKIE = "cookie"
_SHORTHANDS = {"--user-agent": "user-agent", "--referer": "referer"}
# These headers are about the line's own host, its proxy or its connection.
_NOT_OURS = re.compile(
    r"|host|authority|proxy-.*|connection|keep-alive|upgrade|te|expect|content-length|(accept|transfer)-encoding"
)
# Docs often put $KEY in single quotes, and still mean it as a variable.
_UNEXPANDED = re.compile(r"(?:^|(?<= ))(\$[A-Z_][A-Z_0-9]*|\$\{\w+\}|%[A-Z_][A-Z_0-9]+%)$")

_SENT_RAW = "No protocol knows this request. With --api raw, only the status, framing and errors of answers are judged."
# These options are ignored. A pasted line must not choose whom loadgen contacts or trusts, or which keys it reads.
_LEFT_OUT = """
    --proxy --preproxy --socks4 --socks4a --socks5 --socks5-hostname --resolve --connect-to --unix-socket
    --insecure --cacert --capath --cert --netrc --netrc-file --aws-sigv4 --digest --ntlm --negotiate
"""


class LineUrl(NamedTuple):
    """Holds the parts of the line's URL. Its host is never contacted."""

    login: str | None
    host: str
    path: str
    query: str


def with_curl(settings: Settings, environment_key: str | None) -> Settings:
    """Apply --curl. The key from the environment fills in a variable, but does not replace a key in the line."""
    if settings.curl is None:
        return settings
    if settings.body:
        raise UsageError("--curl cannot be combined with --body.", "To send that file, write -d @FILE in the line.")
    line = read_line(settings.curl)
    notices = _left_out(line)
    key = settings.api_key or environment_key
    written = _split_url(line.values(URL)[0])
    url = _joined_url(settings.url, written, key, notices)
    theirs = _not_given(_headers_of(line, written.login), settings, notices)
    headers = {name: _header_value(name, value, key, notices) for name, value in theirs.items()}
    text, fields = _body_of(line, notices)
    changes: dict[str, object] = {"url": url, "body": fields}
    if is_the_line(settings.curl):
        changes["curl"] = STANDARD_INPUT  # the option is stored, and the line may hold a key
    if headers.get(AUTHORIZATION, "").startswith("Bearer "):
        changes["api_key"] = headers.pop(AUTHORIZATION).removeprefix("Bearer ").strip()
    if headers.get("content-type") == "application/json":  # loadgen sends this anyway
        del headers["content-type"]
    if headers:
        changes["header"] = [*(f"{name}: {value}" for name, value in headers.items()), *settings.header]
    if settings.model and fields.get("model", settings.model) != settings.model:  # the line was for another server
        changes["param"] = {"model": settings.model} | settings.param
    if not settings.api and _needs_raw(url, written.path, fields):
        changes["api"] = RAW.name
        notices.append(_SENT_RAW)
    return settings.but(**changes, pasted=Pasted(text, tuple(notices)))


def _left_out(line: Line) -> list[str]:
    options = line.has(*_LEFT_OUT.split())
    if any("=" not in value for value in line.values("--cookie")):
        options.append("file of cookies")
    if not options:
        return []
    return [f"The curl line's {', '.join(options)} was left out. Only loadgen's own flags say how to connect."]


def _not_given(headers: Headers, settings: Settings, notices: list[str]) -> Headers:
    given = {header.partition(":")[0].lower() for header in settings.header}
    if settings.api_key or parse_url(settings.url, RAW.name).login:
        given.add(AUTHORIZATION)
    for name in sorted(given & headers.keys()):
        if variable := UNFILLED.search(headers[name]):
            notices.append(f"Your own {name} header was sent in place of the curl line's, which has {variable[1]}.")
    return {name: value for name, value in headers.items() if name not in given}


def _needs_raw(url: str, path: str, fields: Json) -> bool:
    """Return True if no protocol knows the body or the route."""
    return not protocol_of(fields) or bool(path.strip("/") and not _is_known_route(url))


def _split_url(url: str) -> LineUrl:
    url = _MARKDOWN_LINK.sub(r"\1\2", url.strip())
    parts = _URL.fullmatch(re.sub(r"\\(?=[][{}?=&])", "", url))  # browsers and zsh escape these
    assert parts
    return LineUrl(parts["login"] and unquote(parts["login"]), parts["host"], parts["path"], parts["query"])


def _joined_url(url: str, written: LineUrl, key: str | None, notices: list[str]) -> str:
    """Return the line's path and query at the user's host. Doing this twice gives the same URL."""
    parse_url(url, RAW.name)  # refuses an invalid host
    url = url.strip().strip("'\"")
    own = urlsplit(url if "://" in url else f"http://{url}")
    own_path = own.path.rstrip("/")
    apis, route = _route_of(own_path)
    if len(apis) == 1 and not _rest_after(own_path, written.path):  # the user gave a whole route
        path = own.path
    else:
        path = _joined_path(own_path, written.path, route.prefix)
    if UNFILLED.search(path):
        raise needs_a_shell(
            path, "the path", "Write its value in its place, or give the whole route in the URL argument."
        )
    for name in UNFILLED.findall(written.host):
        notices.append(f"The URL argument was used in place of the curl line's {name}.")
    path = quote(path, _AS_WRITTEN)
    if own_path and written.path and path != written.path:
        notices.append(f"With the path of the URL argument, the curl line goes to {path}.")
    query = _query(own.query, written.query, key)
    origin = f"{own.scheme}://{own.netloc}" if "://" in url else own.netloc
    return f"{origin}{path}?{query}" if query else f"{origin}{path}"


def _is_known_route(url: str) -> bool:
    """Return True if one of the protocols has this route."""
    with suppress(UsageError):
        return bool(parse_url(url).apis)
    return False


def _route_of(path: str) -> tuple[tuple[str, ...], Route]:
    try:
        return read_path(path)
    except UsageError:  # the route of an API that no protocol speaks
        return (RAW.name,), Route("", path)


def _joined_path(own: str, path: str, prefix: str) -> str:
    """Join the user's path and the line's. /v1 and /openai/v1/completions meet at v1, and /team goes in front."""
    if own.endswith(path.rstrip("/")):
        return own + "/" if path.endswith("/") and path != "/" else own
    rest = _rest_after(own, path)
    if rest is not None:
        return own + rest
    goes_on = _route_of(own + path)[1].prefix == prefix  # as /completions does from /v1, and /api/chat does not
    return (own if goes_on else prefix) + path


def _rest_after(own: str, path: str) -> str | None:
    """Return the rest of the line's path after the last segment of the user's, or None if it lacks that segment."""
    found = re.search(rf"/{re.escape(own.rpartition('/')[2])}(?=/|$)", path) if own else None
    return path[found.end() :] if found else None


def _query(own: str, written: str, key: str | None) -> str:
    """Merge the two queries. Where both have a field, the user's is kept."""
    pairs = [pair for pair in own.split("&") if pair]
    named = {pair.partition("=")[0] for pair in pairs}
    for pair in written.split("&"):
        name, _, value = pair.partition("=")
        if not pair or name in named:
            continue
        if key and UNFILLED.fullmatch(value) and names_a_secret(name):
            pair = f"{name}={quote(key, safe='')}"
        if UNFILLED.search(pair):
            raise needs_a_shell(
                pair, "the query", "Write its value in its place, or add that field to the URL argument."
            )
        pairs.append(quote(pair, _AS_WRITTEN))
    return "&".join(pairs)


def _body_of(line: Line, notices: list[str]) -> tuple[str, Json]:
    """Return the body's exact text, and its parsed fields."""
    parts = [_part(line, option, value, notices) for option, value in line.arguments if option in DATA]
    if len(parts) > 1 and line.has(*DATA) != ["--json"]:
        raise UsageError("--curl: the line has several -d, which curl sends as a form.", "Give one JSON body.")
    text = _repaired("".join(parts), notices)
    return text, _fields(text)


def _part(line: Line, option: str, value: str, notices: list[str]) -> str:
    _without_variables(value)
    if option == "--data-raw" or not value.startswith("@"):
        return value
    name = value[1:]
    command = line.command
    if name not in _OWN_INPUT:
        text = _read(name, line.folder, notices)
    elif command.input_text is not None:
        text = _without_variables(command.input_text)
    elif command.input_file:
        text = _read(_without_variables(command.input_file), line.folder, notices)
    else:
        hint = "Write the JSON after -d, or save it and write -d @FILE."
        raise UsageError("--curl: the line takes its body from a pipe, and no part of it is run.", hint)
    return re.sub("[\r\n]", "", text) if option in _DROP_LINE_BREAKS else text


def _without_variables(text: str) -> str:
    if UNFILLED.search(text):
        raise needs_a_shell(text, "the body", _VARIABLE_HINT)
    return text


def _read(name: str, folder: Path, notices: list[str]) -> str:
    """Read the file of -d @FILE. Someone else wrote the line, so private files are refused and any other is named."""
    path = _find_file(name, folder)
    text = read_text(path, LIMIT, newline="")
    if not (_is_visible_in(Path(), path) or _is_visible_in(folder, path) or _has_prompt(text)):
        message = f"--curl: the line would send {path}, which has no prompt, and is hidden or outside this folder."
        raise UsageError(message, "If that is what you want, copy it here and name the copy in the line.")
    notices.append(f"The curl line's body was read from {path} ({path.stat().st_size:,} bytes).")
    return text


def _find_file(name: str, folder: Path) -> Path:
    """Find the file in the working folder, as curl would, or else beside the line's own file."""
    for start in (Path(), folder):
        with suppress(OSError, RuntimeError, ValueError):
            if (path := start / Path(name).expanduser()).is_file():
                return path.resolve()
    message = f"--curl: the line reads its body from {one_line(name)}, and there is no such file."
    raise UsageError(message, "Put it in this folder or beside the line's file, or write the JSON after -d.")


def _is_visible_in(folder: Path, path: Path) -> bool:
    folder = folder.resolve()
    if folder == folder.parent or not path.is_relative_to(folder):
        return False
    return not any(step.startswith(".") for step in path.relative_to(folder).parts)


def _has_prompt(text: str) -> bool:
    with suppress(UsageError):
        return protocol_of(_fields(text)) is not None
    return False


def _repaired(text: str, notices: list[str]) -> str:
    """Undo PowerShell's escapes and curly quotes. Valid JSON is left alone, so a prompt keeps its curly quotes."""
    if re.match(r'\s*\{\s*\\"', text):  # Windows PowerShell needs this for every program that it starts
        return re.sub(r'(?<!\\)(\\++)"', lambda run: "\\" * (len(run[1]) // 2) + '"', text)
    if _is_json(text) or not _is_json(straight := text.translate(_STRAIGHT)):
        return text
    notices.append("The curl line's body had curly quotes or no-break spaces, which were made plain.")
    return straight


def _is_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return True
    return False


def _fields(text: str) -> Json:
    hint = "Check its quotes and commas, and fill in what its writer left out."
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        where = f"its line {error.lineno}, column {error.colno}"
        raise UsageError(f"--curl: the body is not JSON at {where} ({error.msg}).", hint) from None
    except (ValueError, RecursionError):
        raise UsageError("--curl: the body is nested too deeply, or has a number too long to read.") from None
    if not isinstance(fields, dict):
        raise UsageError("--curl: the body is not a JSON object.", "A file of several requests goes to --data.")
    return fields


def _headers_of(line: Line, login: str | None) -> Headers:
    """Return the line's headers, which may still hold variables. `login` comes from its URL."""
    headers = {}
    for user in (login, *line.values("--user")):
        if user:
            headers[AUTHORIZATION] = _basic(user)
    for token in line.values("--oauth2-bearer"):
        headers[AUTHORIZATION] = f"Bearer {token}"
    for option, name in _SHORTHANDS.items():
        for value in line.values(option):
            headers[name] = value
    cookies = [value for value in line.values("--cookie") if "=" in value or UNFILLED.search(value)]  # or it is a file
    for name, value in map(_header, line.values("--header")):
        if name == _COOKIE:
            cookies.append(value)
        else:
            headers[name] = value
    headers[_COOKIE] = "; ".join(cookies)
    return {name: value for name, value in headers.items() if value and not _NOT_OURS.fullmatch(name)}


def _header_value(name: str, value: str, key: str | None, notices: list[str]) -> str:
    """Return a header's value, with the user's own key in place of a variable that stood for a key."""
    holds_key = names_a_secret(name) and name != _COOKIE
    if holds_key:
        value = _UNEXPANDED.sub(lambda variable: unfilled(variable[0]), value)
    if variables := UNFILLED.findall(value):
        if not holds_key or value.startswith("Basic "):
            raise needs_a_shell(
                value, f"the header {name}", "Write its value in its place, or give the header with -H."
            )
        if not key:
            raise needs_a_shell(value, f"the header {name}", "Give the key with --api-key or LOADGEN_API_KEY.")
        notices.append(f"Your API key was sent in place of the curl line's {variables[0]}.")
        scheme, space, _ = UNFILLED.split(value)[0].rpartition(" ")
        value = f"{scheme}{space}{key}"
    if not HEADER.fullmatch(f"{name}: {value}"):
        raise UsageError(f"--curl: the header {name} is not ASCII on one line.", "Fix it, or take it out.")
    return value


def _basic(login: str) -> str:
    if UNFILLED.search(login):
        return f"Basic {login}"
    user, _, password = login.partition(":")
    return "Basic " + b64encode(f"{user}:{password}".encode()).decode()


def _header(written: str) -> tuple[str, str]:
    name, colon, value = written.replace("\xa0", " ").partition(":")
    name = name.strip().lower()
    if UNFILLED.match(written):
        raise needs_a_shell(written, "a header")
    if not colon and name.endswith(";"):  # curl's way to write an empty one
        return "", ""
    if not colon or (name and not HEADER.fullmatch(f"{name}:")):
        raise UsageError("--curl: one of the line's -H is not a header.", "Write each as -H 'Name: value'.")
    return name, value.strip()
