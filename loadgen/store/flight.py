"""Remembers the requests that are in flight or have just ended, so that an incident can be made from them."""

import math
from bisect import bisect_left
from collections import deque
from typing import NamedTuple

from msgspec import Struct

from loadgen.model.answers import Ended, Seen, Sent
from loadgen.model.failure import SnapshotEntry
from loadgen.model.record import Record

# An ended request is kept while one that it overlapped is still open. A hang makes that very long, so there are limits.
KEPT_REQUESTS = 4000
KEPT_BYTES = 128 << 20
# So many of the requests just before a failure are kept too, since they may have caused it.
LEAD_UP = 64
_LEAD_UP_BYTES = 16 << 20


class Snapshot(NamedTuple):
    """The requests around a failure."""

    entries: list[SnapshotEntry]
    complete: bool = True  # false if some that overlapped it were dropped, to stay within the size limits


class _Open(Struct, gc=False):
    number: int  # counts the requests that were sent, from 1
    seen: Seen
    backlog: int  # the others that were open when it was sent


class _Peaks:
    """Gives the highest value since any earlier request was sent.

    It keeps only the values that no later value has reached, so it stays small.
    """

    def __init__(self) -> None:
        self._stack: list[tuple[int, int]] = []

    def push(self, number: int, value: int) -> None:
        while self._stack and self._stack[-1][1] <= value:
            self._stack.pop()
        self._stack.append((number, value))

    def since(self, number: int) -> int:
        return self._stack[bisect_left(self._stack, (number,))][1]


def _size(seen: Seen) -> int:
    return len(seen.request.body or b"") + len(seen.answer)


class Flight:
    """Follows the requests of one load from when they are sent until they no longer matter to an incident."""

    def __init__(self, keeps_all: bool = False) -> None:
        self._keeps_all = keeps_all
        self.open: dict[tuple[int, int], _Open] = {}
        self.prompt_tokens = 0
        self.sent = 0
        self._peak_requests = _Peaks()
        self._peak_tokens = _Peaks()
        self._ended: deque[Seen] = deque()
        self._bytes = 0
        self._forgotten_s = -math.inf

    def add(self, sent: Sent) -> None:
        request = sent.request
        self.sent += 1
        self.open[request.index, request.turn] = _Open(self.sent, Seen(request, sent.at), len(self.open))
        self.prompt_tokens += request.input_tokens
        self._peak_requests.push(self.sent, len(self.open))
        self._peak_tokens.push(self.sent, self.prompt_tokens)

    def end(self, ended: Ended) -> Seen:
        """Note that a request has ended, and add to its record the most that was in flight while it was open."""
        record = ended.record
        if not self._keeps_all:
            self._forget()
        if ended.unsent:
            seen = Seen(ended.unsent, record.start_s)
            record.in_flight = len(self.open)
            record.prompt_tokens_in_flight = self.prompt_tokens
        else:
            entry = self.open.pop((record.index, record.turn))
            seen = entry.seen
            if record.intended_s is not None:
                record.backlog = entry.backlog
            self.prompt_tokens -= seen.request.input_tokens
            record.in_flight = self._peak_requests.since(entry.number)
            record.prompt_tokens_in_flight = self._peak_tokens.since(entry.number)
        seen.record = record
        seen.answer = ended.text
        self._ended.append(seen)
        self._bytes += _size(seen)
        return seen

    def _forget(self) -> None:
        """Drop all but the requests that overlap an open one, and the lead-up before those."""
        ended = self._ended
        oldest_open_s = next(iter(self.open.values())).seen.start_s if self.open else math.inf
        while len(ended) > LEAD_UP and ended[LEAD_UP].end_s < oldest_open_s:
            self._bytes -= _size(ended.popleft())
        while len(ended) > KEPT_REQUESTS or self._bytes > KEPT_BYTES:
            self._forgotten_s = ended[0].end_s
            self._bytes -= _size(ended.popleft())

    def ended(self) -> list[Seen]:
        return list(self._ended)

    def around(self, failed: Record) -> Snapshot:
        """Return the failed request, those that overlapped it and those just before it, in the order of sending."""
        chosen = [SnapshotEntry(entry.seen, "overlap") for entry in self.open.values()]
        lead_up = 0
        size = 0
        for seen in reversed(self._ended):
            if seen.record is failed:
                chosen.append(SnapshotEntry(seen, "failed"))
            elif seen.end_s >= failed.start_s:
                chosen.append(SnapshotEntry(seen, "overlap"))
            elif lead_up < LEAD_UP and size < _LEAD_UP_BYTES:
                chosen.append(SnapshotEntry(seen, "lead_up"))
                lead_up += 1
                size += _size(seen)
        chosen.sort(key=lambda snapshot_entry: snapshot_entry.seen.start_s)
        return Snapshot(chosen, complete=self._forgotten_s < failed.start_s)

    def at_the_end(self) -> Snapshot | None:
        """Return the last requests, with none marked as failed. This is for a failure such as a missed SLO."""
        last = self._ended[-1].record if self._ended else None
        if not last:
            return None
        entries, complete = self.around(last)
        return Snapshot(
            [SnapshotEntry(seen, "overlap" if role == "failed" else role) for seen, role in entries], complete
        )
