"""Put several prompts into one request, as the embeddings API allows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeGuard

from msgspec.structs import replace

from loadgen.model.endpoint import Dialect
from loadgen.model.request import INPUT, Request, Skipped, Source
from loadgen.protocols.messages import flatten


def in_batches(source: Source, dialect: Dialect) -> Source:
    return _Batched(source, dialect.batch_size) if dialect.batch_size else source


@dataclass(frozen=True)
class _Batched:
    """Joins a source's requests into batches of `size`."""

    source: Source
    size: int

    def requests(self, first: int, part: int, parts: int) -> Iterator[Request | Skipped]:
        """Every worker forms all the batches and takes its share, so that the number of workers changes nothing."""
        if self.size == 1:
            return (batch_of([item]) if _can_join(item) else item for item in self.source.requests(first, part, parts))
        return islice(self._all(first), part, None, parts)

    def _all(self, index: int) -> Iterator[Request | Skipped]:
        waiting: list[Request] = []
        for item in self.source.requests(index, 0, 1):
            if not _can_join(item):
                yield item
                continue
            waiting.append(item)
            if len(waiting) == self.size:
                yield replace(batch_of(waiting), index=index)
                index += 1
                waiting = []
        if waiting:
            yield replace(batch_of(waiting), index=index)


def _can_join(item: Request | Skipped) -> TypeGuard[Request]:
    """Return False for a request that is already encoded or already a batch. Those are sent as they are."""
    if isinstance(item, Skipped) or item.body is not None:
        return False
    return not any(message.get("role") == INPUT for message in item.messages)


def batch_of(requests: Sequence[Request]) -> Request:
    """Return one request with all their prompts, the fields and time of the first, and no later turns."""
    return replace(
        requests[0],
        messages=[{"role": INPUT, "content": flatten(request.messages)} for request in requests],
        input_tokens=sum(request.input_tokens for request in requests),
        own_text=any(request.own_text for request in requests),
        clipped=any(request.clipped for request in requests),
        follow_ups=[],
    )
