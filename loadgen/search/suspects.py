"""Which requests may have caused a failure, and how to send them again.

A source is a function of the index, so an index is all that need be kept. A request that is sent again
keeps its own: its bytes are the same, and a data file's place does not move.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from loadgen.model.request import BLOCK, Request, Skipped, Source
from loadgen.model.result import TrialResult

_ROUNDS_GUESSED = 3  # with no record of what overlapped, the last rounds are taken to have


@dataclass(frozen=True)
class Picked:
    """These requests of a source, in this order."""

    source: Source
    indexes: tuple[int, ...]

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request]:
        mine = self.indexes[part::parts]
        found = _find(self.source, set(mine))
        return (found[index] for index in mine if index in found)


@dataclass(frozen=True)
class Rewound:
    """A source from a place that it has passed before."""

    source: Source
    position: int

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request | Skipped]:
        items = self.source.requests(first - first % BLOCK + self.position, part, parts)
        return (item for item in items if isinstance(item, Request))  # a bad row is counted only once


def suspects_of(result: TrialResult, source: Source) -> tuple[int, ...]:
    """The indexes of the requests around a trial's failure, the likeliest first. `source` is that trial's."""
    record = result.judgement.record
    blamed = [record.index] if record else []
    others = _overlapping(result) if result.ended else _last_sent(result, source)
    return tuple(dict.fromkeys([*blamed, *others]))


def _overlapping(result: TrialResult) -> list[int]:
    """With the one that ended just before: a hang-up is over before the crash that it causes."""
    by_end = sorted(result.ended, key=lambda seen: seen.end_s, reverse=True)
    failed = result.judgement.record
    start_s = failed.start_s if failed else by_end[0].start_s
    end_s = failed.end_s if failed else by_end[0].end_s
    during = [seen for seen in by_end if seen.end_s > start_s and seen.start_s <= end_s]
    before = [seen for seen in by_end if seen.end_s <= start_s]
    return [seen.request.index for seen in (*during, *before[:1])]


def _last_sent(result: TrialResult, source: Source) -> Sequence[int]:
    """For a trial from before a resume, of which only counts and the first failure are known."""
    start = result.start
    sent: Sequence[int]
    if isinstance(source, Picked):
        sent = source.indexes[: result.end.sent]
    else:
        first = start.first_index
        if isinstance(source, Rewound):
            first += source.position - first % BLOCK
        sent = range(first, first + result.end.sent)
    return sent[::-1][: _ROUNDS_GUESSED * (start.concurrency or 1)]


def _find(source: Source, indexes: set[int]) -> dict[int, Request]:
    """In one pass, since a data file is read from its start each time."""
    found: dict[int, Request] = {}
    if not indexes:
        return found
    last = max(indexes)
    for item in source.requests(min(indexes), 0, 1):
        if isinstance(item, Request):
            if item.index in indexes:
                found[item.index] = item
            if item.index >= last:
                break
    return found
