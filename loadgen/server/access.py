"""How to reach the server, and which of the user's words are secret."""

import re
import shlex
from base64 import b64encode
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from loadgen.model import Target
from loadgen.net.url import Address
from loadgen.settings import Settings
from loadgen.text import SECRET_NAME

_HARMLESS_HEADERS = {"accept", "accept-encoding", "content-type", "user-agent", "host", "connection"}
_SECRET_KEY = re.compile(rf"(.*[-_.])?(api|access)?{SECRET_NAME}|code", re.I)


def make_target(settings: Settings, address: Address) -> Target:
    headers: dict[str, str] = {}
    if address.login:
        headers["authorization"] = "Basic " + b64encode(address.login.encode()).decode()
    if settings.api_key:
        headers["authorization"] = f"Bearer {settings.api_key}"
    for line in settings.header:
        name, _, value = line.partition(":")
        if name.lower() not in ("content-length", "transfer-encoding", "accept-encoding"):
            headers[name.lower()] = value.strip()
    secrets = [settings.api_key or ""]
    for name, value in headers.items():
        # A header of no known purpose counts as secret once it is long enough to be one.
        if name not in _HARMLESS_HEADERS and (len(value) >= 8 or re.search(f"{SECRET_NAME}|cookie", name)):
            secrets += [value, value.rpartition(" ")[2]]
    for url in (settings.url, settings.proxy, settings.metrics_url, settings.notify):
        secrets += _in_url(url or "")
    if settings.notify and len(path := urlsplit(settings.notify).path) > 12:  # a webhook's path is its key
        secrets.append(path)
    for command in (settings.server_cmd, settings.restart_cmd):
        secrets += _in_command(command or "")
    secrets += [
        value
        for key, value in settings.param.items()
        if isinstance(value, str) and re.search(r"api.?key|secret|password", key)
    ]
    return Target(
        base=address.base,
        query=address.query,
        headers=headers,
        cacert=settings.cacert,
        insecure=settings.insecure,
        proxy=settings.proxy,
        secrets=sorted({spelling for secret in secrets if secret for spelling in (secret, quote(secret, safe=""))}),
    )


def _in_url(text: str) -> list[str]:
    url = urlsplit(text if "://" in text else f"//{text}")
    found = [url.password or url.username or ""]
    raw = [pair.partition("=")[::2] for pair in url.query.split("&")]
    found += [value for key, value in [*raw, *parse_qsl(url.query)] if _SECRET_KEY.fullmatch(key)]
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
    return [value for value in found if not value.isdigit() or len(value) > 8]
