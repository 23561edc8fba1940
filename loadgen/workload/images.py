"""Images that are made on the spot."""

import base64
import struct
import zlib
from random import Random

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_EIGHT_BIT_RGB = (8, 2, 0, 0, 0)
_UNFILTERED = b"\0"  # opens each row


def data_url(side: int, key: int) -> str:
    """A square PNG of one colour, which follows from `key`: short to write down, and new to any cache."""
    row = _UNFILTERED + Random(key).randbytes(3) * side
    header = struct.pack(">II5B", side, side, *_EIGHT_BIT_RGB)
    png = _SIGNATURE + _chunk(b"IHDR", header) + _chunk(b"IDAT", zlib.compress(row * side)) + _chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _chunk(name: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
