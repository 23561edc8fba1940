"""What is in flight, and what was until lately: the raw material of an incident."""

import math
from bisect import bisect_left
from collections import deque

from loadgen.model import Ended, Record, Sent
from loadgen.results.incident import Seen

KEPT_REQUESTS = 4000
KEPT_BYTES = 128 << 20
LEAD_UP = 64
_LEAD_UP_BYTES = 16 << 20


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


class Flight:
    def __init__(self) -> None:
        self.open: dict[tuple[int, int], tuple[int, Seen]] = {}
        self.prompt_tokens = self.sent = 0
        self._peak_requests, self._peak_tokens = _Peaks(), _Peaks()
        self._ended: deque[Seen] = deque()
        self._bytes = 0
        self._forgotten_s = -1.0

    def add(self, sent: Sent) -> None:
        request = sent.request
        self.sent += 1
        self.open[request.index, request.turn] = self.sent, Seen(request, sent.at)
        self.prompt_tokens += request.input_tokens
        self._peak_requests.push(self.sent, len(self.open))
        self._peak_tokens.push(self.sent, self.prompt_tokens)

    def end(self, ended: Ended) -> Seen:
        """Gives the record the most that was in flight while its request was open."""
        record = ended.record
        self._forget()
        if ended.unsent:
            seen = Seen(ended.unsent, record.start_s)
            record.in_flight, record.prompt_tokens_in_flight = len(self.open), self.prompt_tokens
        else:
            moment, seen = self.open.pop((record.index, record.turn))
            self.prompt_tokens -= seen.request.input_tokens
            record.in_flight = self._peak_requests.since(moment)
            record.prompt_tokens_in_flight = self._peak_tokens.since(moment)
        seen.record = record
        self._ended.append(seen)
        self._bytes += len(seen.request.body or b"")
        return seen

    def _forget(self) -> None:
        """Keep what overlaps a request still open, and a lead-up before that, within the size limits."""
        ended = self._ended
        needed = next(iter(self.open.values()))[1].start_s if self.open else math.inf
        while len(ended) > LEAD_UP and ended[LEAD_UP].end_s < needed:
            self._bytes -= len(ended.popleft().request.body or b"")
        while len(ended) > KEPT_REQUESTS or self._bytes > KEPT_BYTES:
            self._forgotten_s = ended[0].end_s
            self._bytes -= len(ended.popleft().request.body or b"")

    def ended(self) -> list[Seen]:
        return list(self._ended)

    def last(self) -> Record | None:
        return self._ended[-1].record if self._ended else None

    def around(self, failed: Record) -> tuple[list[tuple[Seen, str]], bool]:
        """The requests that overlapped it and a lead-up, with their roles; and whether none is missing."""
        chosen = [(seen, "overlap") for _, seen in self.open.values()]
        lead_up, size = 0, 0
        for seen in reversed(self._ended):
            if seen.record is failed:
                chosen.append((seen, "failed"))
            elif seen.end_s >= failed.start_s:
                chosen.append((seen, "overlap"))
            elif lead_up < LEAD_UP and size < _LEAD_UP_BYTES:
                chosen.append((seen, "lead_up"))
                lead_up, size = lead_up + 1, size + len(seen.request.body or b"")
        return sorted(chosen, key=lambda pair: pair[0].start_s), self._forgotten_s < failed.start_s
