"""Ask the server what it is: its protocol, its model, its context window."""

from collections.abc import Sequence
from typing import NamedTuple

from loadgen.model.endpoint import Dialect
from loadgen.model.format import Health
from loadgen.net.client import Http, Page
from loadgen.protocols.address import Address, as_reached, parse_url
from loadgen.protocols.discovery import Discovery
from loadgen.protocols.protocol import Protocol
from loadgen.protocols.table import DEFAULT, NAMES, PROTOCOLS, protocol_named
from loadgen.report.words import refusals
from loadgen.settings.options import Settings

_HEALTH_S = 1.0  # it decides nothing, so it is not worth a wait


class Quest(NamedTuple):
    """What is known of the server before it is asked."""

    address: Address
    api: str | None
    model: str | None


def make_quest(settings: Settings, able: Sequence[str] = (), usual_model: str | None = None) -> Quest:
    """The flag, the URL and the requests themselves may each name the protocol, and must agree.

    `able`: those that can send the requests, the likeliest first. With none, any can.
    """
    address = parse_url(settings.url, settings.api)
    able = [as_reached(api, address) for api in able]
    claims = {"flag": [settings.api] if settings.api else [], "url": address.apis, "body": able}
    made = {who: apis for who, apis in claims.items() if apis}
    agreed = [name for name in able or NAMES if all(name in apis for apis in made.values())]
    if not agreed:
        raise refusals.protocols_differ({who: apis[0] for who, apis in made.items()})
    is_named = bool(able) or len(agreed) == 1
    return Quest(address, agreed[0] if is_named else None, settings.model or address.route.model or usual_model)


class _Pages:
    """Each is fetched once, however many protocols ask for it."""

    def __init__(self, http: Http) -> None:
        self._http = http
        self._seen: dict[str, Page] = {}

    async def needed(self, path: str) -> Page:
        if path not in self._seen:
            self._seen[path] = await self._http.fetch(path)
        return self._seen[path]

    async def optional(self, path: str, body: bytes | None = None) -> Page:
        return self._seen.get(path) or await self._http.try_fetch(path, body)


async def discover(http: Http, quest: Quest) -> Discovery:
    """Raises `httpx.HTTPError` while the server cannot be reached."""
    pages = _Pages(http)
    protocol = await _protocol(pages, quest)
    return await protocol.discover(pages, quest.address.route, quest.model)


async def _protocol(pages: _Pages, quest: Quest) -> Protocol:
    if quest.api:
        return protocol_named(quest.api)
    if quest.address.apis:
        return protocol_named(quest.address.apis[0])
    for protocol in PROTOCOLS:
        if await protocol.is_served(pages, quest.address.route):
            return protocol
    return DEFAULT  # a gateway may pass nothing but the generating route


async def tokenize(http: Http, dialect: Dialect, text: str) -> list[int]:
    return await protocol_named(dialect.api).tokenize(_Pages(http), dialect, text)


async def health(http: Http, dialect: Dialect) -> Health:
    """What the health routes say. It is recorded, and decides nothing."""
    paths = protocol_named(dialect.api).health_paths(dialect)
    return {path: (await http.try_fetch(path, timeout=_HEALTH_S)).status or None for path in paths}
