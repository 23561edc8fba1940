"""A fixed timeout: requests fail after the same time, and none that was served took longer."""

from statistics import median

from loadgen.model.pattern import Clock, FixedTimeout
from loadgen.model.record import SILENT, Record
from loadgen.protocols.gateways import says_timeout

_CLOCKS: tuple[Clock, ...] = ("silence", "total")  # before a first token they agree, and silence claims less
_SHORTEST_S = 0.15  # anything quicker failed at once
# How far the failures may lie from their median: the jitter of a busy machine, or of a coarse timer.
_SPREAD_S = 0.05
_SPREAD_SHARE = 0.03
_WHEN_DECLARED = 2  # times as far, for errors that call themselves timeouts
_MOST_OUTLASTING = 0.05  # of served requests; loadgen may have read a few late
_MOST_NEARBY = 0.25  # with more served in just that time, it is how long the work takes
_MANY = 5
# People set timeouts to round figures. The less else there is to go by, the rounder it must be.
_ROUND_S = 0.1
_ROUNDER_S = 0.5
_EARLY_S = 0.005
_LATE_S = 0.015
_LATE_SHARE = 0.005
_LATEST_SHARE = 0.045  # so that 1.05s is not shown as 1s
_WITH_A_TOKEN_S = 0.003
_NO_REASON_GIVEN = (None, 200, 502, 503)


def find_fixed_timeout(errors: list[Record], served: list[Record]) -> tuple[FixedTimeout, list[Record]] | None:
    """Also gives the errors that it explains. loadgen's own timeouts are no finding."""
    errors = [record for record in errors if record.latency_ms and record.outcome not in SILENT]
    if not errors:
        return None
    declared = 2 * sum(says_timeout(record.status, record.said) for record in errors) >= len(errors)
    for clock in _CLOCKS:
        usual_s = median(_lasted_s(record, clock) for record in errors)
        spread_s = max(_SPREAD_S, _SPREAD_SHARE * usual_s) * (_WHEN_DECLARED if declared else 1)
        alike = [record for record in errors if abs(_lasted_s(record, clock) - usual_s) <= spread_s]
        waits = [_longest_wait_s(record, clock) for record in served]
        if len(alike) < 2 or usual_s < _SHORTEST_S or _share_above(waits, usual_s) > _MOST_OUTLASTING:
            continue
        apart = _share_above(waits, usual_s - spread_s) <= _MOST_NEARBY
        # Delays only add to a time, but a few are measured short. So it is the lower quartile, not the least.
        least_s = sorted(_lasted_s(record, clock) for record in alike)[len(alike) // 4]
        if declared or (apart and _set_by_a_timer(alike, least_s, spread_s)):
            return FixedTimeout(seconds=_as_set(least_s, spread_s), clock=clock), alike
    return None


def _lasted_s(record: Record, clock: Clock) -> float:
    latency_ms = record.latency_ms or 0.0
    if clock == "total" or record.ttft_ms is None:
        return latency_ms / 1000
    last_token_ms = record.ttft_ms + (record.tpot_ms or 0.0) * ((record.output_tokens or 1) - 1)
    return (latency_ms - last_token_ms) / 1000


def _longest_wait_s(record: Record, clock: Clock) -> float:
    if clock == "total" or record.ttft_ms is None:
        return (record.latency_ms or 0.0) / 1000
    return max(record.ttft_ms, record.tpot_ms or 0.0) / 1000


def _share_above(waits: list[float], seconds: float) -> float:
    return sum(wait > seconds for wait in waits) / max(1, len(waits))


def _set_by_a_timer(alike: list[Record], least_s: float, spread_s: float) -> bool:
    """For errors that do not call themselves timeouts, such as a stream that is cut."""
    ends = [record.end_s for record in alike]
    if max(ends) - min(ends) <= 2 * spread_s:  # one crash ends a whole burst at the same age
        return False
    if _at_one_token(alike):
        return False
    telling = len(alike) >= _MANY and all(record.status in _NO_REASON_GIVEN for record in alike)
    step_s = _ROUND_S if telling else _ROUNDER_S
    late_s = least_s - round(least_s / step_s) * step_s
    return -_EARLY_S <= late_s <= max(_LATE_S, _LATE_SHARE * least_s)


def _at_one_token(alike: list[Record]) -> bool:
    """A steady server that fails at its Nth token keeps time too. But a timer does not fire in step with the tokens."""
    if len({record.output_tokens for record in alike}) > 1 or any(record.ttft_ms is None for record in alike):
        return False
    silence_s = median(_lasted_s(record, "silence") for record in alike)
    step_s = median(record.tpot_ms or 0.0 for record in alike) / 1000
    return min(silence_s, abs(silence_s - step_s)) <= _WITH_A_TOKEN_S


def _as_set(least_s: float, spread_s: float) -> float:
    """The roundest figure that the quicker failures came just after."""
    for step_s in (1, _ROUNDER_S, _ROUND_S, _SPREAD_S):
        seconds = round(least_s / step_s) * step_s
        if -_LATE_S <= least_s - seconds <= min(spread_s, _LATEST_SHARE * least_s):
            return round(seconds, 2)
    return round(least_s, 2)
