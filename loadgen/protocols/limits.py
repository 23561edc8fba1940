"""The limits that a server names when it refuses a request."""

import re
from typing import NamedTuple

_READ = 600  # characters. Further on, a refusal may quote the prompt.
_NUMBER = r"(\d{1,3}(?:,\d{3})+|\d+)"
_THEN = r"(?:[\s`'\"(:=]|\b(?:is|of|only|for|this|the|model)\b)*"  # what may stand between a limit's name and its value
_WINDOW = (
    rf"(?:context[ _](?:length|size|window|limit)|max(?:imum)?[ _](?:model|seq|sequence|total)[ _](?:length|len|tokens)"
    rf"|\bn_ctx){_THEN}{_NUMBER}",
    rf"\+ `?max_new_tokens`? must be <= {_NUMBER}",
    rf"{_NUMBER}[ -](?:tokens? )?(?:maximum\b|context (?:length|size|window|limit))",
)
_PROMPT = (
    rf"(?:max(?:imum)?[ _](?:allowed[ _])?(?:input|prompt|allowed|num)[ _](?:length|len|tokens)"
    rf"|number of tokens allowed|current batch size){_THEN}{_NUMBER}",
)
_PROMPT_BELOW = (rf"must have less than {_NUMBER} tokens",)
_ANSWER_FIELD = re.compile(r"max_(?:completion_|output_|new_)?tokens", re.I)
_ANSWER_TOO_SMALL = re.compile(
    r"below (?:the )?minimum|too (?:small|low)|at least|greater than|>=|higher|limit was reached", re.I
)
_LEAST_ANSWER = (rf"(?:>=|at least|greater than(?: or equal to)?|minimum(?: value)?){_THEN}{_NUMBER}",)
_SMALLEST_LIMIT = 32  # a window below this is a misreading


class Limits(NamedTuple):
    window: int | None = None  # for a prompt and its answer together
    prompt: int | None = None


def limits_in(said: str) -> Limits:
    below = _size(_PROMPT_BELOW, said)
    return Limits(_size(_WINDOW, said), below - 1 if below else _size(_PROMPT, said))


def numbers_in(said: str) -> list[int]:
    return [_value(digits) for digits in re.findall(_NUMBER, said[:_READ])]


def wants_longer_answer(said: str) -> bool:
    """A reasoning model may refuse a limit that leaves it no room to think."""
    said = said[:_READ]
    return bool(_ANSWER_FIELD.search(said) and _ANSWER_TOO_SMALL.search(said)) and limits_in(said) == Limits()


def least_answer_in(said: str) -> int | None:
    return _first(_LEAST_ANSWER, said)


def _size(patterns: tuple[str, ...], said: str) -> int | None:
    size = _first(patterns, said)
    return size if size and size >= _SMALLEST_LIMIT else None


def _first(patterns: tuple[str, ...], said: str) -> int | None:
    for pattern in patterns:
        if found := re.search(pattern, said[:_READ], re.I):
            return _value(found[1])
    return None


def _value(digits: str) -> int:
    return int(digits.replace(",", ""))
