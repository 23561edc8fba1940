"""A trace's timestamps as seconds since its first."""

from loadgen.workload.data.timestamps import Timestamp, read_timestamp


class TraceClock:
    """Reads one file's timestamps in order. Only the differences between them matter."""

    def __init__(self) -> None:
        self._last: Timestamp | None = None
        self._now = 0.0

    def read(self, value: object, unit_s: float) -> float:
        stamp = read_timestamp(value, unit_s)
        if self._last is not None:
            step = _step(self._last, stamp)
            if step is None:
                raise ValueError(f"the timestamp {value!r} puts day and month the other way round than those before")
            self._now += step
        self._last = stamp
        return self._now


def _step(old: Timestamp, new: Timestamp) -> float | None:
    """01/02/2024 has two readings. Rows are close in time, so the smaller step is the true one."""
    steps = []
    if old.month_first is not None and new.month_first is not None:
        steps.append(new.month_first - old.month_first)
    if old.day_first is not None and new.day_first is not None:
        steps.append(new.day_first - old.day_first)
    if not steps:
        return None
    step = min(steps, key=abs)
    if new.period and step < -new.period / 2:  # from 23:59 to 00:01 is forwards
        return step + new.period
    return step
