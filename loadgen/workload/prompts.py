"""Prompts of an exact length with no tokenizer: every word in words.txt is one token."""

import random
import re
import struct
from collections.abc import Iterator
from functools import cache
from hashlib import blake2b, shake_128
from pathlib import Path

from loadgen.model import Calibration

WORDS = Path(__file__).with_name("words.txt").read_text().split()  # 2,048: eleven bits each
MIN_WORDS = 4
_TAG = "ticket"  # not in WORDS
_MARKER_WORDS = 7
_ASK = "start your answer with {} then write one very long story"
_ASK_WORDS = 10 + _MARKER_WORDS
_PHRASE = 32
_FOUND = re.compile(rf"((?:[a-z]+ ){{4}}){_TAG} ([a-z]+) ([a-z]+)")


def _hash(*parts: object) -> int:
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest())


_offset = cache(_hash)


def _spell(number: int, words: int) -> list[str]:
    return [WORDS[(number >> 11 * place) & 2047] for place in range(words)]


def marker(seed: int, index: int, turn: int = 0) -> list[str]:
    """Four words that no other index opens with, a tag, and two words of checksum."""
    # Multiplying by an odd number permutes the indexes; the shift spreads blocks into the first word.
    number = (index * 0x9E3779B97F5 + _offset(seed, turn)) % (1 << 44)
    name = _spell(number ^ (number >> 22), 4)
    return [*name, _TAG, *_spell(_hash(seed, *name), 2)]


def markers_in(seed: int, text: str) -> Iterator[str]:
    """The markers of this run that `text` holds."""
    text = text.lower()
    if _TAG not in text:
        return
    for found in _FOUND.finditer(" ".join(re.findall("[a-z]+", text))):
        name = found[1].split()
        check = _spell(_hash(seed, *name), 2)
        if found[2] == check[0] and found[3].startswith(check[1]):
            yield " ".join([*name, _TAG, *check])


@cache
def _phrases() -> list[str]:
    """Drawing phrases is 32 times cheaper than drawing words, which matters at 128k tokens."""
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS, k=_PHRASE)) for _ in range(1024)]


def filler(words: int, *key: object) -> str:
    """`words` words that depend on `key` alone. A shorter text is the start of a longer one."""
    single, (whole, rest), phrases = min(words, _PHRASE), divmod(max(0, words - _PHRASE), _PHRASE), _phrases()
    count = single + whole + 1
    draws = struct.unpack(f"<{count}H", shake_128(repr(key).encode()).digest(2 * count))
    parts = [WORDS[draw & 2047] for draw in draws[:single]] + [phrases[draw & 1023] for draw in draws[single:]]
    parts[-1:] = parts[-1].split()[:rest]
    return " ".join(parts)


def prompt(seed: int, index: int, words: int, turn: int = 0) -> str:
    """Opens with the request's marker and, given room, ends by asking for it back."""
    mark = marker(seed, index, turn)
    if words <= _MARKER_WORDS:
        return " ".join(mark[:words])
    opening, room = " ".join(mark), words - _MARKER_WORDS
    if room <= _ASK_WORDS:
        return f"{opening} {filler(room, seed, index, turn)}"
    return f"{opening} {filler(room - _ASK_WORDS, seed, index, turn)} {_ASK.format(opening)}"


def words_for(tokens: int, calibration: Calibration) -> int:
    """How many words make `tokens` on this server, chat template included."""
    return max(MIN_WORDS, int((tokens - calibration.overhead) / calibration.tokens_per_word + 1e-6))


def tokens_for(words: int, calibration: Calibration) -> int:
    return calibration.overhead + round(words * calibration.tokens_per_word)
