"""grpclib's server, with what the planted bugs and the barrier need of its connections."""

import asyncio
from typing import cast

from grpclib.protocol import H2Protocol
from grpclib.server import Server
from h2.settings import SettingCodes

from loadgen.sim.app import App
from loadgen.sim.asgi import Peer
from loadgen.sim.grpc.service import Service


class Port(Server):
    """The gRPC server. A planted bug can drop its connections."""

    def __init__(self, app: App) -> None:
        super().__init__([Service(app, self.drop)])
        self.barrier = app.barrier
        self.open: dict[Peer, asyncio.Transport] = {}

    def drop(self, peer: Peer) -> None:
        if peer in self.open:
            self.open[peer].close()

    def _protocol_factory(self) -> H2Protocol:
        return _Watched(self, super()._protocol_factory())


class _Watched(H2Protocol):
    """Tells the barrier about one connection."""

    def __init__(self, port: Port, plain: H2Protocol) -> None:
        super().__init__(plain.handler, plain.config, plain.h2_config)
        self._port = port
        self._has_had_call = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._peer: Peer = transport.get_extra_info("peername")
        self._port.open[self._peer] = cast(asyncio.Transport, transport)
        if self._port.barrier:
            self._port.barrier.expect(self._peer)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._port.barrier and self.processor.streams and not self._has_had_call:
            # The barrier cannot have connections used again. This says so without ending the call, as GOAWAY would.
            self._has_had_call = True
            self.connection._connection.update_settings({SettingCodes.MAX_CONCURRENT_STREAMS: 0})
            self.connection.flush()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._port.open.pop(self._peer, None)
        if self._port.barrier:
            self._port.barrier.forget(self._peer)
