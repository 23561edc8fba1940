"""The one way that loadgen talks to a target."""

import json
import ssl
from dataclasses import dataclass, field
from functools import cache
from time import monotonic
from typing import Any

import anyio
import httpx

from loadgen.errors import UsageError
from loadgen.model.endpoint import Dialect, Target
from loadgen.net.connection import Listener, Patience, SlowReader
from loadgen.net.grpc.opening import open_channel
from loadgen.net.transport import CONNECT_TIMEOUT_S, ClientLimit, Transport
from loadgen.version import __version__

_PAGE_LIMIT = 16 << 20  # far above any list of models or page of metrics
_FETCH_S = 10.0  # a busy server is slow even with its small pages
_TRY_FETCH_S = 5.0  # less, for a page that the run can do without
_HEADERS = {
    "User-Agent": f"loadgen/{__version__}",
    "Accept": "*/*",
    "Accept-Encoding": "identity",
    "Content-Type": "application/json",
}
_parse_url = cache(httpx.URL)


def tls_context(target: Target) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=target.cacert)
    except OSError as error:
        raise UsageError(f"Cannot read --cacert {target.cacert}: {error}", "Give it a PEM file.") from None
    if target.insecure:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif not target.cacert and not context.get_ca_certs():
        import certifi  # some Python builds have no system store

        context.load_verify_locations(certifi.where())
    return context


@dataclass
class Page:
    """A small response that is read whole."""

    status: int = 0
    headers: dict[bytes, bytes] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)

    async def ready(self) -> None: ...
    def on_sent(self, at: float, reused: bool, resent: bool) -> None: ...

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.status = status
        self.headers = headers

    def on_body(self, data: bytes, at: float) -> None:
        self.body += data
        if len(self.body) > _PAGE_LIMIT:
            self.scope.cancel()

    def json(self) -> Any:
        """None unless it is a 200 that holds JSON."""
        if self.status != 200:
            return None
        try:
            return json.loads(self.body)
        except (ValueError, RecursionError):
            return None


class Http:
    """Uses loadgen's transport, or httpx's own behind a proxy or when `stock` is set.

    For a gRPC target, a channel stands in for the transport, and answers the same paths.
    """

    def __init__(self, target: Target, stock: bool = False) -> None:
        self.target = target
        self._stock = stock or bool(target.proxy)
        secure = target.base.startswith(("https:", "grpcs:"))
        self._tls: ssl.SSLContext | None = None
        if secure or self._stock:  # httpx's own would load the certificates again for each request
            self._tls = tls_context(target)
        self._headers = httpx.Headers({"Host": httpx.URL(target.base).netloc.decode(), **_HEADERS})
        self._headers.update(target.headers)
        tls = self._tls if secure else None
        self._plain = Transport(tls, self._headers)
        self._channel = open_channel(target, tls) if target.is_grpc else None
        self.transport = self._channel or self._plain

    @property
    def is_rushed(self) -> bool:
        """Whether exchanges have ended whose tasks are still to be woken."""
        return bool(self._plain.finished)

    def catch_up(self) -> None:
        """Do the reads that are overdue, before anything is judged by its silence."""
        self._plain.poller.catch_up()

    async def send(
        self,
        path: str,
        body: bytes | None,
        listener: Listener,
        dialect: Dialect | None = None,
        patience: Patience | None = None,
    ) -> None:
        """POST `body`, or GET without one. Raises `httpx.HTTPError` if the exchange breaks.

        gRPC needs the `dialect` to make tensors of a body.
        """
        if self._channel:
            await self._channel.send(path, body, listener, dialect)
            return
        url = _parse_url(self.target.url(path))
        if not self._stock:
            await self._plain.send(url, body, listener, patience)
            return
        method = "GET" if body is None else "POST"
        await self._send_stock(httpx.Request(method, url, content=body, headers=self._headers), listener)

    async def _send_stock(self, request: httpx.Request, listener: Listener) -> None:
        async def trace(event: str, _: object) -> None:
            if event.endswith("send_request_headers.started"):
                listener.on_sent(monotonic(), False, False)

        request.extensions["trace"] = trace
        slow = listener if isinstance(listener, SlowReader) else None
        # A client each: one shared pool costs time that grows with the square of its size.
        client = httpx.AsyncClient(
            transport=httpx.AsyncHTTPTransport(verify=self._tls or True, proxy=self.target.proxy),
            timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT_S),
            trust_env=False,
        )
        try:
            await listener.ready()
            listener.on_sent(monotonic(), False, False)  # `trace` corrects the time once it has connected
            response = await client.send(request, stream=True)
            headers = {name.lower(): value for name, value in response.headers.raw}
            listener.on_head(response.status_code, headers)
            async for chunk in response.aiter_bytes():
                listener.on_body(chunk, monotonic())
                if slow and slow.resumes_at > monotonic():  # httpx reads no more than it is asked for
                    await anyio.sleep(slow.resumes_at - monotonic())
        except httpx.ProxyError as error:
            if not str(error).startswith("5"):  # only a 5xx says that the proxy could not reach the server
                raise ClientLimit(f"the proxy refused the connection: {error}") from None
            raise httpx.ConnectError(f"could not connect through the proxy: {error}") from None
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            if self.target.proxy and "SSL" not in str(error):  # the handshake is with the server
                raise ClientLimit(f"could not connect to the proxy: {error}") from None
            raise httpx.ConnectError(f"could not connect: {error}") from error
        finally:
            with anyio.CancelScope(shield=True):
                await client.aclose()

    async def fetch(self, path: str, body: bytes | None = None, timeout: float = _FETCH_S) -> Page:
        page = Page()
        page.scope.deadline = anyio.current_time() + timeout
        with page.scope:
            await self.send(path, body, page)
        if page.scope.cancelled_caught:
            raise httpx.ReadTimeout(f"no complete answer to {path} within {timeout:g}s")
        return page

    async def try_fetch(self, path: str, body: bytes | None = None, timeout: float = _TRY_FETCH_S) -> Page:
        """As `fetch`, with status 0 where there was no answer."""
        try:
            return await self.fetch(path, body, timeout)
        except httpx.HTTPError:
            return Page()

    def close_idle(self) -> None:
        self.transport.close_idle()
