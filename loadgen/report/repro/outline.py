"""A case in few words: filler as a count, and requests that come again as a loop."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from loadgen.protocols.bodies import PROMPTS
from loadgen.report.repro.calls import Call
from loadgen.workload.prompts import FILLER, MIN_WORDS

_TEXT_KEYS = (*PROMPTS, "content", "text")
_SHORTEST_RUN = 3  # fewer are shorter written out, and may be among an opening's words
_RUN = re.compile(rf"((?:{FILLER}\b){{{_SHORTEST_RUN},}})")
_START = re.compile(rf" ?((?:[a-z]+ ){{{MIN_WORDS - 1}}}[a-z]+)")
_OPENING = re.compile(rf" ?[a-z]+(?: [a-z]+){{{MIN_WORDS - 1},9}}")  # it only keeps prompts apart
_FEWEST_ROUNDS = 3
_LONGEST_ROUND = 256  # steps


@dataclass(frozen=True)
class Filler:
    words: int


@dataclass(frozen=True)
class Opening:
    """Words that a script makes up, `MIN_WORDS` of them."""

    shared: int | None = None  # its number, where several prompts of one round have the same


@dataclass(frozen=True)
class Text:
    parts: tuple[str | Filler | Opening, ...]


@dataclass(frozen=True)
class NewWave:
    """All earlier requests end first."""


@dataclass(frozen=True)
class Loop:
    rounds: int
    steps: list["Step"]
    shared: list[Opening]  # made anew in each round


Step = NewWave | Call | Loop  # every string in such a call's body is a `Text`
_Item = NewWave | Call


def outline(waves: list[list[Call]], own_words: bool = False) -> list[Step]:
    """`own_words`: with no loop, and so no opening that is made up."""
    items: list[_Item] = []
    for wave in waves:
        items += [NewWave(), *wave]
    if own_words:
        return [as_written(item) if isinstance(item, Call) else item for item in items]
    return _Outliner(items).steps(0, len(items), None)


def as_written(call: Call) -> Call:
    """With its own opening words."""
    return _abridged(call, {})


def loops_in(steps: list[Step]) -> Iterator[Loop]:
    for step in steps:
        if isinstance(step, Loop):
            yield step
            yield from loops_in(step.steps)


class _Outliner:
    """Prompts that share their opening in the case must share one in the script, and no others may."""

    def __init__(self, items: list[_Item]) -> None:
        self._items = items
        calls = [item for item in items if isinstance(item, Call)]
        self._uses = Counter(key for call in calls for key, _ in _starts(call))
        kept = {key for call in calls for key, is_opening in _starts(call) if not (call.plain and is_opening)}
        self._keys = [[key for key, _ in _starts(item) if key not in kept] for item in items]
        forms: dict[str, int] = {}
        self._forms = [
            forms.setdefault(repr(_abridged(item, dict.fromkeys(keys, Opening()))), len(forms))
            if isinstance(item, Call)
            else -1
            for item, keys in zip(items, self._keys, strict=True)
        ]

    def steps(self, start: int, end: int, made: dict[str, Opening] | None) -> list[Step]:
        """`made`: the openings that the loops round these items make up. None outside a loop."""
        steps: list[Step] = []
        while start < end:
            length, rounds = self._longest_loop(start, end)
            if rounds >= _FEWEST_ROUNDS:
                steps.append(self._loop(start, length, rounds, made or {}))
                start += length * rounds
                continue
            item = self._items[start]
            steps.append(_abridged(item, made or {}) if isinstance(item, Call) else item)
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
        """The openings that a loop among these items will make for itself."""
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
        """Its length and its rounds."""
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
        """Equal for two stretches that differ only in openings of their own."""
        numbers = {key: number for number, key in enumerate(self._local(start, end))}
        openings = tuple(numbers.get(key, key) for keys in self._keys[start:end] for key in keys)
        return tuple(self._forms[start:end]), openings

    def _local(self, start: int, end: int) -> list[str]:
        """The openings that no request outside this stretch has."""
        uses = Counter(key for keys in self._keys[start:end] for key in keys)
        return [key for key, count in uses.items() if count == self._uses[key]]


def _starts(item: _Item) -> Iterator[tuple[str, bool]]:
    """The first words of each stretch of its prompt between fillers, and whether the stretch is a mere opening."""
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
    """An opening that is made up keeps its count of words: filler takes the place of the rest."""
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
