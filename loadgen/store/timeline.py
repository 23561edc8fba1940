"""A run over time, in a bounded number of buckets that widen as it goes on."""

from loadgen.model.events import ClientPulse
from loadgen.model.format import Metrics
from loadgen.model.record import Record
from loadgen.store.stats import Stats
from loadgen.store.tally import BUSY_LAG_MS, fills_core

_CENTROIDS = 40  # a bucket shows only a median and a maximum
_MOST_PULSE_STEPS = 100  # bounds the work for a pulse that spans a long stall


class Bucket(Stats):
    def __init__(self) -> None:
        super().__init__(_CENTROIDS)
        self.first_failure: Record | None = None
        self.peak_lag_ms = 0
        self.busy_pulses = 0
        self.metrics: Metrics = {}  # the highest value of each

    def merge(self, other: Stats) -> None:
        super().merge(other)
        if isinstance(other, Bucket):
            self.first_failure = self.first_failure or other.first_failure
            self.peak_lag_ms = max(self.peak_lag_ms, other.peak_lag_ms)
            self.busy_pulses += other.busy_pulses
            self.add_metrics(other.metrics)

    def add_metrics(self, values: Metrics) -> None:
        for name, value in values.items():
            self.metrics[name] = max(value, self.metrics.get(name, value))


class Timeline:
    """Merging keeps counts and maxima, so no failure or spike is thinned away."""

    def __init__(self, width: float, limit: int, start: float = 0.0, fixed: bool = False) -> None:
        self.width = width
        self.start = start
        self.buckets: list[Bucket] = []
        self._limit = limit
        self._fixed = fixed  # what comes late goes into the last bucket

    def at(self, seconds: float) -> Bucket:
        place = max(0, int((seconds - self.start) / self.width))
        if self._fixed:
            place = min(place, self._limit - 1)
        while place >= self._limit:
            self.buckets = paired(self.buckets)
            self.width *= 2
            place //= 2
        while place >= len(self.buckets):
            self.buckets.append(Bucket())
        return self.buckets[place]

    def add(self, record: Record, failed: bool, good: bool) -> None:
        bucket = self.at(record.onset_s)
        bucket.add(record, failed, good)
        if failed and not bucket.first_failure:
            bucket.first_failure = record

    def add_pulse(self, pulse: ClientPulse) -> None:
        """It marks every bucket that it spans."""
        steps = int(min(pulse.seconds / self.width, _MOST_PULSE_STEPS)) + 1
        for bucket in {self.at(pulse.t - pulse.seconds * step / steps) for step in range(steps + 1)}:
            bucket.peak_lag_ms = max(bucket.peak_lag_ms, round(pulse.lag_ms))
            bucket.busy_pulses += fills_core(pulse) or pulse.lag_ms >= BUSY_LAG_MS

    def start_of(self, place: float) -> float:
        return round(self.start + place * self.width, 3)


def paired(buckets: list[Bucket]) -> list[Bucket]:
    merged = [Bucket() for _ in buckets[::2]]
    for place, bucket in enumerate(buckets):
        merged[place // 2].merge(bucket)
    return merged
