"""`--curl`, into a URL, headers and a body. What the user gives beside it comes first."""

import json
import re
from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from loadgen.config.curl.arguments import DATA, STANDARD_INPUT, URL, Line, is_the_line, read_line, unknown
from loadgen.config.curl.words import HOLE, hole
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

# Where a curl line goes: its path and query, at the host of the URL argument.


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


# The body of a curl line.


_OWN_INPUT = ("-", "/dev/stdin")
_DROP_LINE_BREAKS = ("--data", "--data-ascii")  # as curl does, from a file
_STRAIGHT = str.maketrans("“”„″\xa0", '"""" ')
_MEND_VARIABLE = "Write its value in its place, or save the body to a file and write -d @FILE."


def body_of(line: Line, said: list[str]) -> tuple[str, Json]:
    """The text to send, and its meaning. What the user should know of it is added to `said`."""
    parts = [_part(line, option, value, said) for option, value in line.arguments if option in DATA]
    if len(parts) > 1 and line.has(*DATA) != ["--json"]:
        raise UsageError("--curl: the line has several -d, which curl sends as a form.", "Give one JSON body.")
    text = _mended("".join(parts), said)
    return text, _fields(text)


def _part(line: Line, option: str, value: str, said: list[str]) -> str:
    _filled(value)
    if option == "--data-raw" or not value.startswith("@"):
        return value
    name = value[1:]
    command = line.command
    if name not in _OWN_INPUT:
        text = _read(name, line.folder, said)
    elif command.input_text is not None:
        text = _filled(command.input_text)
    elif command.input_file:
        text = _read(_filled(command.input_file), line.folder, said)
    else:
        hint = "Write the JSON after -d, or save it and write -d @FILE."
        raise UsageError("--curl: the line takes its body from a pipe, and no part of it is run.", hint)
    return re.sub("[\r\n]", "", text) if option in _DROP_LINE_BREAKS else text


def _filled(text: str) -> str:
    if HOLE.search(text):
        raise unknown(text, "the body", _MEND_VARIABLE)
    return text


def _read(name: str, folder: Path, said: list[str]) -> str:
    """Somebody else wrote the line, so it may not send just any of the user's files, nor any without a word."""
    path = _found(name, folder)
    text = read_text(path, LIMIT, newline="")
    if not (_lies_open_in(Path(), path) or _lies_open_in(folder, path) or _has_prompt(text)):
        message = f"--curl: the line would send {path}, which has no prompt, and is hidden or outside this folder."
        raise UsageError(message, "If that is what you want, copy it here and name the copy in the line.")
    said.append(f"The curl line's body was read from {path} ({path.stat().st_size:,} bytes).")
    return text


def _found(name: str, folder: Path) -> Path:
    """Where curl would look, or else beside the line's own file."""
    for start in (Path(), folder):
        with suppress(OSError, RuntimeError, ValueError):
            if (path := start / Path(name).expanduser()).is_file():
                return path.resolve()
    message = f"--curl: the line reads its body from {one_line(name)}, and there is no such file."
    raise UsageError(message, "Put it in this folder or beside the line's file, or write the JSON after -d.")


def _lies_open_in(folder: Path, path: Path) -> bool:
    folder = folder.resolve()
    if folder == folder.parent or not path.is_relative_to(folder):
        return False
    return not any(step.startswith(".") for step in path.relative_to(folder).parts)


def _has_prompt(text: str) -> bool:
    with suppress(UsageError):
        return protocol_of(_fields(text)) is not None
    return False


def _mended(text: str, said: list[str]) -> str:
    """Only what is no JSON as it stands: a prompt's own curly quotes stay."""
    if re.match(r'\s*\{\s*\\"', text):  # Windows PowerShell needs this for every program that it starts
        return re.sub(r'(?<!\\)(\\++)"', lambda run: "\\" * (len(run[1]) // 2) + '"', text)
    if _is_json(text) or not _is_json(straight := text.translate(_STRAIGHT)):
        return text
    said.append("The curl line's body had curly quotes or no-break spaces, which were made plain.")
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


# The headers of a curl line, and its key.


Headers = dict[str, str]  # by their names in lower case
AUTHORIZATION = "authorization"
_COOKIE = "cookie"
_SHORTHANDS = {"--user-agent": "user-agent", "--referer": "referer"}
# They are about the line's own host, its proxy or its connection.
_NOT_OURS = re.compile(
    r"|host|authority|proxy-.*|connection|keep-alive|upgrade|te|expect|content-length|(accept|transfer)-encoding"
)
# Docs often put one in single quotes, where it was still meant as a variable.
_UNEXPANDED = re.compile(r"(?:^|(?<= ))(\$[A-Z_][A-Z_0-9]*|\$\{\w+\}|%[A-Z_][A-Z_0-9]+%)$")


def headers_of(line: Line, login: str | None) -> Headers:
    """`login` is that of its URL. Their values may still have holes."""
    headers = {}
    for user in (login, *line.values("--user")):
        if user:
            headers[AUTHORIZATION] = _basic(user)
    for token in line.values("--oauth2-bearer"):
        headers[AUTHORIZATION] = f"Bearer {token}"
    for option, name in _SHORTHANDS.items():
        for value in line.values(option):
            headers[name] = value
    cookies = [value for value in line.values("--cookie") if "=" in value or HOLE.search(value)]  # or it is a file
    for name, value in map(_header, line.values("--header")):
        if name == _COOKIE:
            cookies.append(value)
        else:
            headers[name] = value
    headers[_COOKIE] = "; ".join(cookies)
    return {name: value for name, value in headers.items() if value and not _NOT_OURS.fullmatch(name)}


def filled(name: str, value: str, key: str | None, said: list[str]) -> str:
    """The user's own key takes the place of a variable that stood for one."""
    holds_key = names_a_secret(name) and name != _COOKIE
    if holds_key:
        value = _UNEXPANDED.sub(lambda variable: hole(variable[0]), value)
    if holes := HOLE.findall(value):
        if not holds_key or value.startswith("Basic "):
            raise unknown(value, f"the header {name}", "Write its value in its place, or give the header with -H.")
        if not key:
            raise unknown(value, f"the header {name}", "Give the key with --api-key or LOADGEN_API_KEY.")
        said.append(f"Your API key was sent in place of the curl line's {holes[0]}.")
        scheme, space, _ = HOLE.split(value)[0].rpartition(" ")
        value = f"{scheme}{space}{key}"
    if not HEADER.fullmatch(f"{name}: {value}"):
        raise UsageError(f"--curl: the header {name} is not ASCII on one line.", "Mend it, or take it out.")
    return value


def _basic(login: str) -> str:
    if HOLE.search(login):
        return f"Basic {login}"
    user, _, password = login.partition(":")
    return "Basic " + b64encode(f"{user}:{password}".encode()).decode()


def _header(written: str) -> tuple[str, str]:
    name, colon, value = written.replace("\xa0", " ").partition(":")
    name = name.strip().lower()
    if HOLE.match(written):
        raise unknown(written, "a header")
    if not colon and name.endswith(";"):  # curl's way to write an empty one
        return "", ""
    if not colon or (name and not HEADER.fullmatch(f"{name}:")):
        raise UsageError("--curl: one of the line's -H is not a header.", "Write each as -H 'Name: value'.")
    return name, value.strip()


# `--curl`, into a URL, headers and a body. What the user gives beside it comes first.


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
