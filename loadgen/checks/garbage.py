"""The output of a model whose numbers have gone bad: one token over and over, or tokens drawn at random."""

import re
import unicodedata
from itertools import pairwise

from loadgen.checks.check import Answered

_TAIL = 400  # characters. Numbers that have gone bad stay so, and the end is enough.
_LONGEST_TOKEN = 24
# Prose has dots and round numbers, so a short run counts only where it fills the answer.
_FEWEST_REPEATS = 6
_LONG_REPEATS = 8
_NEAR = 48  # characters: a salad that began late is not diluted by what came before
_FILLED_SHARE = 0.75
_RUN = re.compile(rf"(.{{1,{_LONGEST_TOKEN}}}?)\1{{{_FEWEST_REPEATS - 1},}}", re.S)
# A few replacement characters are only tokens that split a character.
_FEWEST_BROKEN = 4
_BROKEN_SHARE = 0.1
# A translation quotes another script or two. A salad changes between many, all the time.
_FEWEST_SCRIPTS = 4
_CHARACTERS_A_CHANGE = 12
_WRITTEN_TOGETHER = {"HIRAGANA": "CJK", "KATAKANA": "CJK", "KATAKANA-HIRAGANA": "CJK", "FULLWIDTH": "CJK"}


def find(answered: Answered) -> str | None:
    for text in answered.texts():
        tail = text[-_TAIL:]
        if _ends_in_a_run(tail) or _is_salad(tail) or _is_salad(tail[-_NEAR:]):
            return tail
    return None


def opens_as_garbage(text: str) -> bool:
    """A word may be cut in two at its start."""
    return any(_RUN.match(text, start) for start in range(_FEWEST_REPEATS)) or _is_salad(text[:_NEAR])


def _ends_in_a_run(text: str) -> bool:
    backwards = text[::-1]
    run = _RUN.match(backwards)
    if not run:
        return False
    length = run.end()
    if length >= _FILLED_SHARE * len(text):
        return True
    return length >= _LONG_REPEATS * len(run[1])


def _is_salad(text: str) -> bool:
    if text.isascii():
        return False
    if text.count("\ufffd") >= max(_FEWEST_BROKEN, _BROKEN_SHARE * len(text)):
        return True
    scripts = [_script(character) for character in text if character.isalpha() or character == "\ufffd"]
    changes = sum(before != after for before, after in pairwise(scripts))
    return len(set(scripts)) >= _FEWEST_SCRIPTS and changes * _CHARACTERS_A_CHANGE >= len(text)


def _script(letter: str) -> str:
    name = unicodedata.name(letter, "").partition(" ")[0]
    return _WRITTEN_TOGETHER.get(name, name)
