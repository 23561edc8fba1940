"""The output of a model whose numbers have gone bad: one token over and over, or tokens drawn at random."""

import re
import unicodedata
from collections.abc import Callable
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
_NO_WORD = re.compile(r"[\W\d_]+|\s*<.*>")
# A few replacement characters are only tokens that split a character.
_FEWEST_BROKEN = 4
_BROKEN_SHARE = 0.1
# A translation quotes another script or two. A salad changes between many, all the time.
_FEWEST_SCRIPTS = 4
_CHARACTERS_A_CHANGE = 12
_WRITTEN_TOGETHER = {"HIRAGANA": "CJK", "KATAKANA": "CJK", "KATAKANA-HIRAGANA": "CJK", "FULLWIDTH": "CJK"}


def find_marks(answered: Answered) -> str | None:
    """NaN logits pick the first token of the vocabulary, which is a mark such as "!" or <unk>."""
    return _first(answered, lambda tail: _NO_WORD.fullmatch(_repeated_at_end(tail)))


def find_loop(answered: Answered) -> str | None:
    return _first(answered, lambda tail: (token := _repeated_at_end(tail)) and not _NO_WORD.fullmatch(token))


def find_salad(answered: Answered) -> str | None:
    return _first(answered, lambda tail: _is_salad(tail) or _is_salad(tail[-_NEAR:]))


def _first(answered: Answered, is_garbage: Callable[[str], object]) -> str | None:
    return next(filter(is_garbage, (text[-_TAIL:] for text in answered.texts)), None)


def opens_as_garbage(text: str) -> bool:
    """A word may be cut in two at its start."""
    return any(_RUN.match(text, start) for start in range(_FEWEST_REPEATS)) or _is_salad(text[:_NEAR])


def _repeated_at_end(text: str) -> str:
    """The token, or nothing."""
    run = _RUN.match(text[::-1])
    if run and run.end() >= min(_FILLED_SHARE * len(text), _LONG_REPEATS * len(run[1])):
        return run[1][::-1]
    return ""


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
