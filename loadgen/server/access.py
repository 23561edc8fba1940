"""How to reach the server."""

from base64 import b64encode

from loadgen.model.endpoint import Target
from loadgen.protocols.address import parse_url
from loadgen.protocols.table import DEFAULT, protocol_named
from loadgen.settings.options import Settings
from loadgen.settings.secrets import screen_settings, secrets_in_environment

_OWN_HEADERS = ("content-length", "transfer-encoding", "accept-encoding")  # a pasted one would break the framing


def basic_auth(login: str) -> str:
    return "Basic " + b64encode(login.encode()).decode()


def make_target(settings: Settings) -> Target:
    address = parse_url(settings.url, settings.api)
    protocol = protocol_named(settings.api or next(iter(address.apis), DEFAULT.name))
    headers = protocol.headers(settings.api_key) | _headers(settings, address.login)
    secrets = screen_settings(settings).secrets
    if not settings.ray:  # a target travels to its workers, and these must not leave the machine
        secrets += secrets_in_environment(settings)
    if address.login:
        secrets.append(basic_auth(address.login).removeprefix("Basic "))
    return Target(
        base=address.base,
        query=address.query,
        headers=headers,
        cacert=settings.cacert,
        insecure=settings.insecure,
        proxy=settings.proxy,
        secrets=secrets,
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
