"""A run over time, in a bounded number of buckets that widen as it goes on."""

from loadgen.model import Record
from loadgen.results.stats import Stats


class Bucket(Stats):
    def __init__(self) -> None:
        super().__init__(centroids=40)
        self.first_failure: Record | None = None
        self.peak_lag_ms = self.busy_pulses = 0
        self.metrics: dict[str, float] = {}  # the highest value of each

    def merge(self, other: Stats) -> None:
        super().merge(other)
        if isinstance(other, Bucket):
            self.first_failure = self.first_failure or other.first_failure
            self.add_metrics(other.metrics)

    def add_metrics(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.metrics[name] = max(value, self.metrics.get(name, value))


class Timeline:
    """Merging keeps counts and maxima, so no failure or spike is thinned away."""

    def __init__(self, width: float, limit: int, start: float = 0.0, fixed: bool = False) -> None:
        self.width, self.start = width, start
        self.buckets: list[Bucket] = []
        self._limit, self._fixed = limit, fixed  # fixed: what comes late goes into the last bucket

    def at(self, seconds: float) -> Bucket:
        place = max(0, int((seconds - self.start) / self.width))
        if self._fixed:
            place = min(place, self._limit - 1)
        while place >= self._limit:
            self.buckets, self.width, place = paired(self.buckets), self.width * 2, place // 2
        while place >= len(self.buckets):
            self.buckets.append(Bucket())
        return self.buckets[place]

    def add(self, record: Record, failed: bool, good: bool) -> None:
        bucket = self.at(record.onset_s)
        bucket.add(record, failed, good)
        if failed and not bucket.first_failure:
            bucket.first_failure = record

    def start_of(self, place: float) -> float:
        return round(self.start + place * self.width, 3)


def paired(buckets: list[Bucket]) -> list[Bucket]:
    merged = [Bucket() for _ in buckets[::2]]
    for place, bucket in enumerate(buckets):
        merged[place // 2].merge(bucket)
    return merged
