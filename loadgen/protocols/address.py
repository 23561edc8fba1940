"""Splits the URL that the user gave into the server's address and what its path says about the API."""

import re
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

import httpx

from loadgen.errors import UsageError
from loadgen.protocols.discovery import Route
from loadgen.protocols.table import GRPC, PROTOCOLS, RAW

_EXAMPLE = "Give the server's address, such as localhost:8000 or https://host/v1."
# Routes that loadgen has no protocol for. Mistaken for a gateway's prefix, they would give a puzzling 404.
_OTHER_APIS = ("/rerank", "/score", "/classify", "/pooling", "/api/embed", "/generate", "/generate_stream")


class Address(NamedTuple):
    base: str
    query: str
    login: str | None  # user:password
    apis: tuple[str, ...]  # the protocols that the path could mean. It is empty if the path says nothing.
    route: Route


def parse_url(text: str, api: str | None = None) -> Address:
    """Parse the user's URL. `api` is the value of --api, if given."""
    url = _split(text.strip().strip("'\""))
    if api == GRPC.name:
        url = url._replace(scheme=url.scheme.replace("http", "grpc"))
    apis, route = _meaning(url, api)
    login = None
    if url.username is not None:
        login = f"{unquote(url.username)}:{unquote(url.password or '')}"
    return Address(f"{url.scheme}://{_host(url)}{route.prefix}", url.query, login, apis, route)


def as_reached(api: str, address: Address) -> str:
    """Return the protocol that takes requests for `api` to this address. Triton has an HTTP and a gRPC port."""
    if api not in (GRPC.name, GRPC.over_http):
        return api
    return GRPC.name if GRPC.name in address.apis else GRPC.over_http


def _meaning(url: SplitResult, api: str | None) -> tuple[tuple[str, ...], Route]:
    path = url.path.rstrip("/")
    if url.scheme in GRPC.schemes:
        return (GRPC.name,), GRPC.read_own_path(path)
    return ((), Route("", url.path or None)) if api == RAW.name else read_path(path)


def read_path(path: str) -> tuple[tuple[str, ...], Route]:
    """Return the protocols that explain most of the path, and its route.

    For example, /v2/models is Triton's, and not OpenAI's list of models under the prefix /v2.
    """
    readings = {protocol.name: route for protocol in PROTOCOLS if (route := protocol.read_path(path))}
    if not readings and path.endswith(_OTHER_APIS):
        raise UsageError(f"loadgen knows no protocol for {path}.", "Send it a request with --api raw --body FILE.")
    if not readings:
        return (), Route(path)
    best = min(readings.values(), key=lambda route: len(route.prefix))
    return tuple(name for name, route in readings.items() if route.prefix == best.prefix), best


def _host(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2]


def _split(text: str) -> SplitResult:
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        if not url.hostname or url.port == 0 or re.search(r"\s", text):
            raise ValueError(text)
        httpx.URL(f"http://{_host(url)}{url.path}")
        url.hostname.encode("idna")
    except (ValueError, httpx.InvalidURL):
        raise UsageError("The URL's host or port is not valid.", _EXAMPLE) from None
    if url.scheme not in ("http", "https", *GRPC.schemes):
        raise UsageError(f"loadgen speaks HTTP and HTTPS, and gRPC to Triton, not {url.scheme}.", _EXAMPLE)
    return url
