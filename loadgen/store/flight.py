"""What is in flight, and what was until lately: the raw material of an incident."""

import math
from bisect import bisect_left
from collections import deque
from typing import NamedTuple

from loadgen.model.answers import Ended, Seen, Sent
from loadgen.model.failure import Witness
from loadgen.model.record import Record

# Ended requests are kept while one that they overlapped is open, which a hang can make very long.
KEPT_REQUESTS = 4000
KEPT_BYTES = 128 << 20
# What came just before a failure may have set it up.
LEAD_UP = 64
_LEAD_UP_BYTES = 16 << 20


class Scene(NamedTuple):
    """The requests around a failure."""

    witnesses: list[Witness]
    complete: bool = True  # none that overlapped it has been forgotten


class _Open(NamedTuple):
    moment: int  # how many had been sent, with this one
    seen: Seen
    backlog: int  # the others that were open when it left


class _Peaks:
    """The highest value since any earlier moment, holding only values that nothing later has topped."""

    def __init__(self) -> None:
        self._stack: list[tuple[int, int]] = []

    def push(self, moment: int, value: int) -> None:
        while self._stack and self._stack[-1][1] <= value:
            self._stack.pop()
        self._stack.append((moment, value))

    def since(self, moment: int) -> int:
        return self._stack[bisect_left(self._stack, (moment,))][1]


def _size(seen: Seen) -> int:
    return len(seen.request.body or b"")


class Flight:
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
        """Gives the record the most that was in flight while its request was open."""
        record = ended.record
        if not self._keeps_all:
            self._forget()
        if ended.unsent:
            seen = Seen(ended.unsent, record.start_s)
            record.in_flight = len(self.open)
            record.prompt_tokens_in_flight = self.prompt_tokens
        else:
            moment, seen, backlog = self.open.pop((record.index, record.turn))
            if record.intended_s is not None:
                record.backlog = backlog
            self.prompt_tokens -= seen.request.input_tokens
            record.in_flight = self._peak_requests.since(moment)
            record.prompt_tokens_in_flight = self._peak_tokens.since(moment)
        seen.record = record
        self._ended.append(seen)
        self._bytes += _size(seen)
        return seen

    def _forget(self) -> None:
        """Keep what overlaps a request still open, and a lead-up before that, within the size limits."""
        ended = self._ended
        oldest_open_s = next(iter(self.open.values())).seen.start_s if self.open else math.inf
        while len(ended) > LEAD_UP and ended[LEAD_UP].end_s < oldest_open_s:
            self._bytes -= _size(ended.popleft())
        while len(ended) > KEPT_REQUESTS or self._bytes > KEPT_BYTES:
            self._forgotten_s = ended[0].end_s
            self._bytes -= _size(ended.popleft())

    def ended(self) -> list[Seen]:
        return list(self._ended)

    def around(self, failed: Record) -> Scene:
        chosen = [Witness(entry.seen, "overlap") for entry in self.open.values()]
        lead_up = 0
        size = 0
        for seen in reversed(self._ended):
            if seen.record is failed:
                chosen.append(Witness(seen, "failed"))
            elif seen.end_s >= failed.start_s:
                chosen.append(Witness(seen, "overlap"))
            elif lead_up < LEAD_UP and size < _LEAD_UP_BYTES:
                chosen.append(Witness(seen, "lead_up"))
                lead_up += 1
                size += _size(seen)
        chosen.sort(key=lambda witness: witness.seen.start_s)
        return Scene(chosen, complete=self._forgotten_s < failed.start_s)

    def at_the_end(self) -> Scene | None:
        """For a failure that no single request showed."""
        last = self._ended[-1].record if self._ended else None
        if not last:
            return None
        witnesses, complete = self.around(last)
        return Scene([Witness(seen, "overlap" if role == "failed" else role) for seen, role in witnesses], complete)
