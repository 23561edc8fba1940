"""Requests built in quiet moments, so that a wave of endings has less to do."""

from collections import deque
from collections.abc import Iterator
from time import monotonic

from loadgen.model import Dialect, Request, Skipped
from loadgen.protocols.encode import encode

_MOST_TOKENS = 8_000_000  # about 50 MB of prompts


class ReadAhead:
    def __init__(self, items: Iterator[Request | Skipped], dialect: Dialect) -> None:
        self._items, self._dialect = items, dialect
        self._ready: deque[Request | Skipped] = deque()
        self._tokens = 0

    def take(self) -> Request | Skipped | None:
        if not self._ready:
            return next(self._items, None)
        if isinstance(item := self._ready.popleft(), Request):
            self._tokens -= item.input_tokens
        return item

    def fill(self, count: float, until: float) -> None:
        while len(self._ready) < count and self._tokens < _MOST_TOKENS and monotonic() < until:
            if (item := next(self._items, None)) is None:
                return
            if isinstance(item, Request):
                self._tokens += item.input_tokens
                item = item if item.follow_ups else encode(item, self._dialect)  # later turns need its messages
            self._ready.append(item)
