"""Whether requests that loadgen hung up on had already been left without an answer.

A wait in a queue is no evidence. So a silence counts only if the server served later requests meanwhile, or nobody.
"""

import math
from collections.abc import Iterator
from copy import copy
from typing import NamedTuple

from loadgen.model.record import Record
from loadgen.store.stats import figure
from loadgen.store.tally import Tally
from loadgen.verdict.buffering import is_bunched
from loadgen.verdict.lag import delay_of

# A silence is unusual, or clearly a hang, at this many times the longest wait that ended well, and this many seconds.
_UNUSUAL_TIMES = 3
_UNUSUAL_S = 1.0
_CLEAR_TIMES = 10
_CLEAR_S = 5.0  # a healthy server may pause for a few seconds, to collect garbage or to compile
_FEWEST_TO_BE_CLEAR = 5  # ok requests. Fewer say little about what is usual.
_TOGETHER_S = 0.5  # requests sent this close together may reach the queue in any order


class Overdue(NamedTuple):
    record: Record
    clear: bool  # otherwise it may yet have been answered


class _Wait(NamedTuple):
    """How long a healthy server might keep a request waiting, from what this trial has shown."""

    likely_s: float = 0.0
    worst_s: float = 0.0

    def or_longer(self, other: "_Wait") -> "_Wait":
        return _Wait(max(self.likely_s, other.likely_s), max(self.worst_s, other.worst_s))


def find_overdue(cut: list[Record], tally: Tally, oldest_open_s: float, window: int) -> Iterator[Overdue]:
    """`cut` were hung up on together, and are not in the tally yet. `oldest_open_s`: the send of any that goes on."""
    timed = tally.stats.latency.n_values
    if not timed or all(_silent_s(record) < _UNUSUAL_S for record in cut):
        return
    service = copy(tally.service)
    for record in cut:
        service.add(record)
    in_order = sorted(cut, key=lambda record: record.start_s)
    waits = _waits_up_to(in_order, tally, window)
    streaming = [record for record in cut if record.ttft_ms is not None and _silent_s(record) < _UNUSUAL_S]
    oldest_at_work_s = min([oldest_open_s, *(record.start_s for record in streaming)])
    own_delay_s = delay_of(tally).added_ms(tally.lag_ms) / 1000
    for record, wait in zip(in_order, waits, strict=True):
        if service.served_start_s > record.onset_s + _TOGETHER_S:  # it was passed over
            silent_s = _silent_s(record)
        elif oldest_open_s == math.inf:  # any of the others may be the one that holds up the rest
            silent_s = min(_silent_s(record), record.end_s - service.advanced_s)
            wait = waits[-1]
        else:
            continue
        silent_s -= own_delay_s
        if silent_s >= max(_UNUSUAL_S, _UNUSUAL_TIMES * wait.likely_s):
            far_too_long = silent_s >= max(_CLEAR_S, _CLEAR_TIMES * wait.worst_s)
            may_be_queued = oldest_at_work_s <= record.onset_s + _TOGETHER_S  # on another replica than the rest
            yield Overdue(record, far_too_long and not may_be_queued and timed >= _FEWEST_TO_BE_CLEAR)


def _silent_s(record: Record) -> float:
    return record.silent_s or 0.0


def _waits_up_to(in_order: list[Record], tally: Tally, window: int) -> list[_Wait]:
    """A request may wait for as long as any silent one that was sent before it."""
    waits = []
    longest = _Wait()
    for record in in_order:
        if _silent_s(record) >= _UNUSUAL_S:
            longest = longest.or_longer(_wait_for(record, tally, window))
        waits.append(longest)
    return waits


def _wait_for(record: Record, tally: Tally, window: int) -> _Wait:
    """The longest wait that ended well, scaled up for a request that is larger than any that was answered."""
    stats = tally.stats
    seen = tally.service
    larger = max(1.0, record.asked_input_tokens / seen.prompt)
    at_worst = larger**2  # attention is quadratic
    if record.stream and not stats.ttft.is_empty() and not is_bunched(stats):
        longest_ms = max(figure(stats.ttft, "max") or 0.0, figure(stats.itl, "max") or 0.0)
    else:  # nothing shows until the whole answer is made, and it may run to its limit
        longest_ms = figure(stats.latency, "max") or 0.0
        limit = record.asked_output_tokens or window
        larger = max(larger, limit / seen.limit)
        at_worst = max(at_worst, (limit / seen.answer) ** 2)
    return _Wait(larger * longest_ms / 1000, at_worst * longest_ms / 1000)
