"""Make PNG images for requests, and parse their sizes."""

import base64
import re
import struct
import zlib
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from loadgen.model.format import Json
from loadgen.workload.lengths import RANGE_MARK

SIZE_FORMS = "512, 1920x1080, 224..1024 or 640x480..1920x1080"
_LONGEST_SIDE = 8192  # pixels: above what any hosted API takes
_SIZE = re.compile(r"(\d{1,9})(?:\s*[x\u00d7*]\s*(\d{1,9}))?(?:\s*px)?", re.I)
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_EIGHT_BIT_RGB = (8, 2, 0, 0, 0)
_ONE_BIT_PALETTE = (1, 3, 0, 0, 0)
_UNFILTERED = b"\0"  # opens each row
_COLOUR_BYTES = 3


class Size(NamedTuple):
    """An image's width and height, in pixels."""

    width: int
    height: int

    @property
    def pixels(self) -> int:
        return self.width * self.height

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


@dataclass(frozen=True)
class Sizes:
    """Draws sizes from `low` to `high`, with both sides growing together."""

    low: Size
    high: Size

    def draw(self, rng: Random) -> Size:
        share = rng.random()
        return Size(*(round(low + (high - low) * share) for low, high in zip(self.low, self.high, strict=True)))

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}..{self.high}"


def parse_sizes(value: object) -> Sizes:
    if isinstance(value, Sizes):
        return value
    ends = [_SIZE.fullmatch(part) for part in RANGE_MARK.split(str(value).strip())]
    sizes = [Size(int(end[1]), int(end[2] or end[1])) for end in ends if end]
    if len(sizes) != len(ends) or len(sizes) > 2:
        raise ValueError(f"{value!r} is not a size in pixels; write {SIZE_FORMS}")
    low = sizes[0]
    high = sizes[-1]
    if low.width > high.width or low.height > high.height:
        raise ValueError(f"{value!r} runs backwards; put the smaller size first, and give another shape its own kind")
    if min(low) < 1 or max(high) > _LONGEST_SIDE:
        raise ValueError(f"a side has 1 to {_LONGEST_SIDE:,} pixels")
    return Sizes(low, high)


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def data_url(side: int, key: int) -> str:
    """Return a square PNG of one colour, which depends on `key`. It is small, and no cache has seen it."""
    row = _UNFILTERED + Random(key).randbytes(_COLOUR_BYTES) * side
    return _png(Size(side, side), _EIGHT_BIT_RGB, _chunk(b"IDAT", zlib.compress(row * side)))


def noise_url(size: Size, key: str) -> str:
    """Return a PNG of noise in two colours, which depend on `key`.

    At one bit a pixel it is about as large as a JPEG photograph, and it is quick to make because it is not compressed.
    """
    rng = Random(key)
    palette = rng.randbytes(2 * _COLOUR_BYTES)
    stride = len(_UNFILTERED) + (size.width + 7) // 8
    rows = bytearray(rng.randbytes(stride * size.height))
    rows[::stride] = _UNFILTERED * size.height
    return _png(size, _ONE_BIT_PALETTE, _chunk(b"PLTE", palette) + _chunk(b"IDAT", zlib.compress(rows, level=0)))


def _png(size: Size, form: tuple[int, ...], chunks: bytes) -> str:
    png = _SIGNATURE + _chunk(b"IHDR", struct.pack(">II5B", *size, *form)) + chunks + _chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _chunk(name: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
