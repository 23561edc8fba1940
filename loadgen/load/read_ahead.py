"""Requests built in quiet moments, so that a wave of endings has less to do."""

from collections import deque
from collections.abc import Iterator
from time import monotonic

from loadgen.model.endpoint import Dialect
from loadgen.model.request import Request, Skipped
from loadgen.protocols.encode import encode

_MOST_TOKENS = 8_000_000  # about 50 MB of prompts


class ReadAhead:
    def __init__(self, items: Iterator[Request | Skipped], dialect: Dialect) -> None:
        self._items = items
        self._dialect = dialect
        self._ready: deque[Request | Skipped] = deque()
        self._tokens = 0

    def take(self) -> Request | Skipped | None:
        """None once the source has run dry."""
        if not self._ready:
            return next(self._items, None)
        item = self._ready.popleft()
        if isinstance(item, Request):
            self._tokens -= item.input_tokens
        return item

    def put_back(self, request: Request) -> None:
        self._ready.appendleft(request)
        self._tokens += request.input_tokens

    def fill(self, count: float, until: float) -> None:
        """Have up to `count` ready, working no later than `until`."""
        while len(self._ready) < count and self._tokens < _MOST_TOKENS and monotonic() < until:
            item = next(self._items, None)
            if item is None:
                return
            if isinstance(item, Request):
                self._tokens += item.input_tokens
                if not item.follow_ups:  # encoding drops the messages, which later turns need
                    item = encode(item, self._dialect)
            self._ready.append(item)
