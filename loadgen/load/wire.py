"""What the coordinator and a worker say to each other, and how it crosses a socket."""

import asyncio
import pickle
import struct
from enum import Enum, auto
from typing import Any, NamedTuple

from msgspec import Struct

from loadgen.model.traffic import LoadEvent

_LENGTH = struct.Struct("!Q")


class Order(Enum):
    GO_ON = auto()
    STOP = auto()
    ABORT = auto()


class Stamped(Struct, gc=False):
    at_s: float  # since the run's start
    event: LoadEvent


class Poll(NamedTuple):
    events: list[Stamped]  # since the last poll
    complete_to_s: float | None  # no earlier event is still to come; None once the worker is done


class Call(NamedTuple):
    method: str
    arguments: tuple[object, ...]


class Reply(NamedTuple):
    result: Any = None
    error: str | None = None


def frame(message: Call | Reply) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


async def read_frame(reader: asyncio.StreamReader) -> Any:
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return pickle.loads(await reader.readexactly(length))
