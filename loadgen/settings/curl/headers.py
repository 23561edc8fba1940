"""The headers of a curl line, and its key."""

import re
from base64 import b64encode

from loadgen.errors import UsageError
from loadgen.masking import names_a_secret
from loadgen.settings.curl.line import Line, unknown
from loadgen.settings.curl.quoting import HOLE, hole
from loadgen.settings.values import HEADER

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
