"""The output of a model that is stuck, or whose numbers have gone bad."""

import zlib

from loadgen.checks.check import Answered
from loadgen.text import one_line

_TAIL = 1000  # characters. A model that gets stuck stays so, and the end is enough.
_SHOWN = 200
_FEWEST_BYTES = 80  # a shorter text does not compress either way
_STUCK_RATIO = 10  # prose compresses about threefold, and a stuck model's output far more
_ZLIB_OVERHEAD = 8
# A few replacement characters are only tokens that split a character.
_FEWEST_BROKEN = 8
_BROKEN_SHARE = 0.25


def find(answered: Answered) -> str | None:
    text = answered.text
    if _repeats_itself(text[-_TAIL:].encode()):
        return one_line(text[-_SHOWN:])
    if text.count("\ufffd") > max(_FEWEST_BROKEN, len(text) * _BROKEN_SHARE):
        return one_line(text)
    return None


def _repeats_itself(tail: bytes) -> bool:
    if len(tail) < _FEWEST_BYTES:
        return False
    packer = zlib.compressobj(1, wbits=11, memLevel=1)  # the default clears 256 kB for every answer
    packed = len(packer.compress(tail) + packer.flush()) - _ZLIB_OVERHEAD
    return packed < len(tail) / _STUCK_RATIO
