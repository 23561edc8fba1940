"""Makes a case short enough to read: filler becomes a count, and requests that repeat become a loop.

A synthetic prompt has an opening of a few words that keep it apart from other prompts, and then filler. Requests that
differ only in their openings form a loop, for which the script makes up new openings.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from loadgen.protocols.bodies import PROMPTS
from loadgen.repro.calls import Call
from loadgen.workload.prompts import FILLER, MIN_WORDS

_TEXT_KEYS = (*PROMPTS, "content", "text")
_SHORTEST_RUN = 3  # of filler. Fewer words may be part of an opening.
_RUN = re.compile(rf"((?:{FILLER}\b){{{_SHORTEST_RUN},}})")
_START = re.compile(rf" ?((?:[a-z]+ ){{{MIN_WORDS - 1}}}[a-z]+)")
_OPENING = re.compile(rf" ?[a-z]+(?: [a-z]+){{{MIN_WORDS - 1},9}}")
_FEWEST_ROUNDS = 3
_LONGEST_ROUND = 256  # steps


@dataclass(frozen=True)
class Filler:
    """A run of the filler word."""

    words: int


@dataclass(frozen=True)
class Opening:
    """The first `MIN_WORDS` words of a prompt, which the script makes up."""

    shared: int | None = None  # a number, if several prompts of one round have the same opening


@dataclass(frozen=True)
class Text:
    """A string of a request's body, in parts."""

    parts: tuple[str | Filler | Opening, ...]


@dataclass(frozen=True)
class Wait:
    """The script waits here until every earlier request has ended."""


@dataclass(frozen=True)
class Loop:
    rounds: int
    steps: list["Step"]
    shared: list[Opening]  # the script makes these up once in each round


Step = Wait | Call | Loop  # every string in such a call's body is a `Text`
_Item = Wait | Call


def outline(waves: list[list[Call]], own_words: bool = False) -> list[Step]:
    """Return the steps that send these waves. With `own_words` there is no loop, so every prompt stays exact."""
    items: list[_Item] = []
    for wave in waves:
        items += [*wave, Wait()]
    if own_words:
        steps: list[Step] = [as_written(item) if isinstance(item, Call) else item for item in items]
    else:
        steps = _LoopFinder(items).steps(0, len(items), {})
    return steps[:-1] if steps[-1] == Wait() else steps


def as_written(call: Call) -> Call:
    """Return the call with its filler as a count, and with its own opening."""
    return _abridged(call, {})


def loops_in(steps: list[Step]) -> Iterator[Loop]:
    for step in steps:
        if isinstance(step, Loop):
            yield step
            yield from loops_in(step.steps)


def calls_in(steps: list[Step]) -> Iterator[Call]:
    """Yield each call once, however many rounds its loop has."""
    for step in steps:
        if isinstance(step, Loop):
            yield from calls_in(step.steps)
        elif isinstance(step, Call):
            yield step


class _LoopFinder:
    """Finds the loops in a case.

    Two prompts share an opening in the script exactly if they did in the case, because that decides cache hits. An
    opening's key is its first words. An item's form is a number that is equal for items that differ only in openings.
    """

    def __init__(self, items: list[_Item]) -> None:
        self._items = items
        calls = [item for item in items if isinstance(item, Call)]
        self._uses = Counter(key for call in calls for key, _ in _starts(call))
        kept = {key for call in calls for key, is_opening in _starts(call) if not (call.any_words and is_opening)}
        self._keys = [[key for key, _ in _starts(item) if key not in kept] for item in items]
        forms: dict[str, int] = {}
        self._forms = [
            forms.setdefault(repr(_abridged(item, dict.fromkeys(keys, Opening()))), len(forms))
            if isinstance(item, Call)
            else -1
            for item, keys in zip(items, self._keys, strict=True)
        ]

    def steps(self, start: int, end: int, made: dict[str, Opening]) -> list[Step]:
        """`made` has the openings that the loops around these items make up, by their keys."""
        steps: list[Step] = []
        while start < end:
            length, rounds = self._longest_loop(start, end)
            if rounds >= _FEWEST_ROUNDS:
                steps.append(self._loop(start, length, rounds, made))
                start += length * rounds
                continue
            item = self._items[start]
            steps.append(_abridged(item, made) if isinstance(item, Call) else item)
            start += 1
        return steps

    def _loop(self, start: int, length: int, rounds: int, outer: dict[str, Opening]) -> Loop:
        made = dict(outer)
        shared = []
        inner = self._within_inner_loops(start, start + length)
        for key in self._local(start, start + length):
            if self._uses[key] == 1:
                made[key] = Opening()
            elif key not in inner:
                made[key] = Opening(shared=1 + sum(opening.shared is not None for opening in made.values()))
                shared.append(made[key])
        return Loop(rounds, self.steps(start, start + length, made), shared)

    def _within_inner_loops(self, start: int, end: int) -> set[str]:
        """Return the keys of the openings that a loop among these items makes up for itself."""
        keys: set[str] = set()
        while start < end:
            length, rounds = self._longest_loop(start, end)
            if rounds < _FEWEST_ROUNDS:
                start += 1
                continue
            for _ in range(rounds):
                keys.update(self._local(start, start + length))
                start += length
        return keys

    def _longest_loop(self, start: int, end: int) -> tuple[int, int]:
        """Return the length and the rounds of the loop from `start` that covers the most items."""
        best = (1, 1)
        forms = self._forms
        for length in range(1, min(_LONGEST_ROUND, (end - start) // _FEWEST_ROUNDS) + 1):
            if forms[start] != forms[start + length] or (best[1] > 1 and start + best[0] * best[1] == end):
                continue
            if forms[start : start + length] != forms[start + length : start + 2 * length]:
                continue
            first = self._round(start, start + length)
            reached = start + length
            while reached + length <= end and self._round(reached, reached + length) == first:
                reached += length
            rounds = (reached - start) // length
            if rounds >= _FEWEST_ROUNDS and length * rounds > best[0] * best[1]:
                best = (length, rounds)
        return best

    def _round(self, start: int, end: int) -> Hashable:
        """Return a value that is equal for two stretches if they differ only in openings of their own."""
        numbers = {key: number for number, key in enumerate(self._local(start, end))}
        openings = tuple(numbers.get(key, key) for keys in self._keys[start:end] for key in keys)
        return tuple(self._forms[start:end]), openings

    def _local(self, start: int, end: int) -> list[str]:
        """Return the keys of the openings that no request outside this stretch has."""
        uses = Counter(key for keys in self._keys[start:end] for key in keys)
        return [key for key, count in uses.items() if count == self._uses[key]]


def _starts(item: _Item) -> Iterator[tuple[str, bool]]:
    """For each part of a prompt between runs of filler, yield its first words and whether it is only an opening."""
    for text in _prompts(item.body, False) if isinstance(item, Call) else ():
        for piece in _RUN.split(text)[::2]:
            if found := _START.match(piece):
                yield found[1], bool(_OPENING.fullmatch(piece))


def _prompts(value: Any, is_prompt: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _prompts(item, key in _TEXT_KEYS)
    elif isinstance(value, list):
        for item in value:
            yield from _prompts(item, is_prompt)
    elif isinstance(value, str) and is_prompt:
        yield value


def _abridged(call: Call, made: dict[str, Opening]) -> Call:
    return call._replace(body=_with_texts(call.body, made, False))


def _with_texts(value: Any, made: dict[str, Opening], is_prompt: bool) -> Any:
    if isinstance(value, dict):
        return {key: _with_texts(item, made, key in _TEXT_KEYS) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_texts(item, made, is_prompt) for item in value]
    if isinstance(value, str):
        return _text(value, made if is_prompt else {})
    return value


def _text(text: str, made: dict[str, Opening]) -> Text:
    """Split a string into parts. If a made-up opening is shorter than the real one, filler keeps the word count."""
    parts: list[str | Filler | Opening] = []
    pieces = _RUN.split(text)
    for piece, run in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
        words = len(run) // len(FILLER)
        found = _START.match(piece)
        if found and found[1] in made:
            parts += [piece[: found.start(1)], made[found[1]]]
            words += len(piece.split()) - MIN_WORDS
        else:
            parts.append(piece)
        parts.append(Filler(words) if words >= _SHORTEST_RUN else FILLER * words)
    joined: list[str | Filler | Opening] = []
    for part in filter(None, parts):
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        else:
            joined.append(part)
    return Text(tuple(joined))
