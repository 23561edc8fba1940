"""Plain TCP on Linux, read with the time at which the kernel got the bytes. A late read then changes no timing."""

import asyncio
import select
import socket
import struct
import sys
from collections import deque
from collections.abc import Iterable
from time import monotonic, time
from typing import Any, NamedTuple, Protocol

IS_OFFERED = sys.platform == "linux"
_TIMESTAMPNS = 35  # Python has no name for this option
_TIMESPEC = struct.Struct("ll")
_STAMP_ROOM = socket.CMSG_SPACE(_TIMESPEC.size)
_READ_BYTES = 64 << 10  # more would be mapped and unmapped for each read
_SAME_MOMENT_S = 0.001  # the two clocks are read one after the other
_ROUND_S = 0.004
_READS_PER_PASS = 256  # then timers and sends get their turn
_PASSES_PER_SWEEP = 4  # at most, over all sockets, or sends would keep a first token waiting until the second is there
_BATCHES_PER_PASS = 16  # about a millisecond of work


class Respite(NamedTuple):
    """What follows may lie unread for this long, or until so many bytes have come or the connection ends."""

    seconds: float
    size: int


class Receiver(Protocol):
    def received(self, data: bytes, at: float) -> Respite | None: ...

    def connection_lost(self, exc: Exception | None) -> None: ...


class Poller:
    """The event loop watches one descriptor for all sockets, which costs less than a callback of its own for each."""

    def __init__(self) -> None:
        self.has_stamped = False
        self._sockets: dict[int, StampedSocket] = {}
        self._rounds: dict[int, list[StampedSocket]] = {}  # those whose reads are put off, by when they are due
        self._due: deque[tuple[int, StampedSocket]] = deque()

    @property
    def is_batching(self) -> bool:
        return bool(self._rounds)

    def add(self, descriptor: int, stamped: "StampedSocket") -> None:
        if not self._sockets:
            self._epoll = select.epoll()
            self._loop = asyncio.get_running_loop()
            self._loop.add_reader(self._epoll.fileno(), self._poll)
        self._sockets[descriptor] = stamped
        self._epoll.register(descriptor, select.EPOLLIN)

    def watch_writes(self, descriptor: int, is_wanted: bool) -> None:
        self._epoll.modify(descriptor, select.EPOLLIN | is_wanted * select.EPOLLOUT)

    def remove(self, descriptor: int) -> None:
        del self._sockets[descriptor]
        self._epoll.unregister(descriptor)
        if not self._sockets:
            self._loop.remove_reader(self._epoll.fileno())
            self._epoll.close()

    def put_off(self, stamped: "StampedSocket", seconds: float) -> int:
        """Reads that are due together share a timer, and cost less in a row. Gives the number of its round."""
        now = monotonic()
        number = int((now + seconds) / _ROUND_S)
        if number not in self._rounds:
            self._rounds[number] = []
            self._loop.call_later(number * _ROUND_S - now, self._begin_round, number)
        self._rounds[number].append(stamped)
        return number

    def _begin_round(self, number: int) -> None:
        if not self._due:
            self._loop.call_soon(self._read_due)
        self._due.extend((number, stamped) for stamped in self._rounds.pop(number))

    def _read_due(self) -> None:
        """A few in each pass: they lose nothing by waiting, where a first token or a send does."""
        self.catch_up(_BATCHES_PER_PASS)
        if self._due:
            self._loop.call_soon(self._read_due)

    def catch_up(self, most: int = sys.maxsize) -> None:
        """Do the reads that were put off and are due."""
        for _ in range(min(most, len(self._due))):
            number, stamped = self._due.popleft()
            if stamped.round == number:  # or it has been read, or closed, since
                stamped.read()

    def _poll(self) -> None:
        sockets = self._sockets
        most = max(_READS_PER_PASS, len(sockets) // _PASSES_PER_SWEEP)
        for descriptor, events in self._epoll.poll(0, most):
            if events & select.EPOLLOUT and descriptor in sockets:
                sockets[descriptor].send_rest()
            if events != select.EPOLLOUT and descriptor in sockets:
                sockets[descriptor].read()


class StampedSocket(asyncio.Transport):
    """As much of a transport as a connection uses."""

    def __init__(self, connected: socket.socket, receiver: Receiver, poller: Poller) -> None:
        self._socket = connected
        self._descriptor = connected.fileno()
        self._receiver = receiver
        self._poller = poller
        self._unsent = memoryview(b"")
        self._send_error: OSError | None = None
        self.round: int | None = None  # in which it is to be read, if not as soon as bytes come
        self._wakes_at = 1  # bytes
        self._is_writing = False
        self._latest = monotonic()  # no byte that is still to be read can be older than this
        self._is_open = True
        connected.setsockopt(socket.SOL_SOCKET, _TIMESTAMPNS, 1)
        poller.add(self._descriptor, self)

    def writelines(self, list_of_data: Iterable[Any]) -> None:
        self._latest = monotonic()
        self._unsent = memoryview(b"".join(list_of_data))
        self.send_rest()

    def send_rest(self) -> None:
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent) :] or memoryview(b"")
        except BlockingIOError:
            pass
        except OSError as error:  # an early answer may still be there to read
            self._send_error = error
        is_writing = bool(self._unsent) and not self._send_error
        if is_writing != self._is_writing and self._is_open:
            self._is_writing = is_writing
            self._poller.watch_writes(self._descriptor, is_writing)

    def get_write_buffer_size(self) -> int:
        return len(self._unsent)

    def read(self) -> None:
        self.round = None
        try:
            data, stamps, _, _ = self._socket.recvmsg(_READ_BYTES, _STAMP_ROOM)
        except BlockingIOError:
            return self._wake_at(1)
        except OSError as error:
            return self._lose(error)
        if not data:
            return self._lose(self._send_error)
        respite = self._receiver.received(data, self._arrival(stamps))
        if respite and self._is_open:
            self.round = self._poller.put_off(self, respite.seconds)
        self._wake_at(respite.size if respite else 1)

    def _arrival(self, stamps: list[tuple[int, int, bytes]]) -> float:
        """Of the last segment that was read. The kernel tells it by the wall clock, which may be set meanwhile."""
        wall = time()  # first, so that a pause between the two makes no arrival too early
        at = monotonic()
        if stamps:
            self._poller.has_stamped = True
            seconds, nanoseconds = _TIMESPEC.unpack(stamps[0][2])
            age_s = wall - seconds - nanoseconds / 1e9
            if 0 < age_s < at - self._latest + _SAME_MOMENT_S:
                at = max(self._latest, at - age_s)
        self._latest = at
        return at

    def _wake_at(self, size: int) -> None:
        if size != self._wakes_at and self._is_open:
            self._wakes_at = size
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)

    def _lose(self, error: OSError | None) -> None:
        self.abort()
        self._receiver.connection_lost(error)

    def abort(self) -> None:
        if self._is_open:
            self._is_open = False
            self.round = None
            self._poller.remove(self._descriptor)
            self._socket.close()
