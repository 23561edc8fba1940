"""How to reach the server, and which of the user's words are secret."""

import re
import shlex
from base64 import b64encode
from collections.abc import Iterator
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from loadgen.model.endpoint import Target
from loadgen.protocols.address import parse_url
from loadgen.settings.options import Settings
from loadgen.text import SECRET_NAME

_HARMLESS_HEADERS = {"accept", "accept-encoding", "content-type", "user-agent", "host", "connection"}
_OWN_HEADERS = ("content-length", "transfer-encoding", "accept-encoding")  # a pasted one would break the framing
_SECRET_KEY = re.compile(rf"(.*[-_.])?(api|access)?{SECRET_NAME}|code", re.I)
_SECRET_PARAM = re.compile(r"api.?key|secret|password")
_SHORTEST_KEY = 8  # a header of no known purpose counts as secret once it is long enough to be one
_LONGEST_PLAIN_PATH = 12  # beyond /hook or /api/notify, a webhook's path is its key
_LONGEST_COUNT = 8  # digits: `--max-token 4096` is no secret


def basic_auth(login: str) -> str:
    return "Basic " + b64encode(login.encode()).decode()


def make_target(settings: Settings) -> Target:
    address = parse_url(settings.url)
    headers = _headers(settings, address.login)
    secrets = {*_in_headers(headers), *_in_options(settings)} - {""}
    return Target(
        base=address.base,
        query=address.query,
        headers=headers,
        cacert=settings.cacert,
        insecure=settings.insecure,
        proxy=settings.proxy,
        secrets=sorted(secrets | {quote(secret, safe="") for secret in secrets}),
    )


def _headers(settings: Settings, login: str | None) -> dict[str, str]:
    headers = {}
    if login:
        headers["authorization"] = basic_auth(login)
    if settings.api_key:
        headers["authorization"] = f"Bearer {settings.api_key}"
    for line in settings.header:
        name, _, value = line.partition(":")
        if name.lower() not in _OWN_HEADERS:
            headers[name.lower()] = value.strip()
    return headers


def _in_headers(headers: dict[str, str]) -> Iterator[str]:
    for name, value in headers.items():
        if name not in _HARMLESS_HEADERS and (len(value) >= _SHORTEST_KEY or re.search(f"{SECRET_NAME}|cookie", name)):
            yield value
            yield value.rpartition(" ")[2]  # without "Bearer"


def _in_options(settings: Settings) -> Iterator[str]:
    yield settings.api_key or ""
    for url in filter(None, (settings.url, settings.proxy, settings.metrics_url, settings.notify)):
        yield from _in_url(url)
    hook = urlsplit(settings.notify or "").path
    if len(hook) > _LONGEST_PLAIN_PATH:
        yield hook
    for command in filter(None, (settings.server_cmd, settings.restart_cmd)):
        yield from _in_command(command)
    for key, value in settings.param.items():
        if isinstance(value, str) and _SECRET_PARAM.search(key):
            yield value


def _in_url(text: str) -> list[str]:
    url = urlsplit(text if "://" in text else f"//{text}")
    found = [url.password or url.username or ""]
    as_written = [pair.partition("=")[::2] for pair in url.query.split("&")]
    found += [value for key, value in [*as_written, *parse_qsl(url.query)] if _SECRET_KEY.fullmatch(key)]
    return [*found, *map(unquote, found)]


def _in_command(command: str) -> list[str]:
    """The values of `--api-key X`, `--token=X` and `HF_TOKEN=X`."""
    try:
        words = shlex.split(command)
    except ValueError:
        words = command.split()
    found = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, sign, value = word.partition("=")
        if _SECRET_KEY.fullmatch(name) and (sign or name.startswith("-")):
            found.append(value if sign else following)
    return [value for value in found if not value.isdigit() or len(value) > _LONGEST_COUNT]
