"""Whether a soak got slower: a step or a slope against a warmed-up baseline."""

import math
from collections.abc import Callable
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

from loadgen.model import Json
from loadgen.results.timeline import Bucket, Timeline, paired

_WARM_UP = 1 / 16  # of the windows
_WARM_UP_ROUNDS = 4  # of the first requests' latency
_MIN_SAMPLES = 4  # in a typical window; fewer, and windows are merged
_MIN_SIDE = 3  # windows of baseline, and of decay
_SIGNIFICANCE = 6.0  # standard errors
_SMALLEST = 0.25  # below this a change is reported only if --max-decay asks for less
# Changes smaller than this are scheduling noise, whatever their ratio.
_FLOOR_MS = {"ttft_ms": 15.0, "tpot_ms": 1.0, "latency_ms": 30.0}


class Point(NamedTuple):
    place: int
    cost: float  # higher is worse: a time, or seconds for each token
    window: Bucket


def find_decay(windows: Timeline, outages: list[tuple[float, float]], max_decay: float, closed: bool) -> Json | None:
    """The worst lasting change. One that passed by itself is not decay; one that an outage ended is."""
    buckets, width = windows.buckets[:-1], windows.width  # the last is still filling, or holds the drain
    while len(buckets) >= 24 and median(bucket.ok for bucket in buckets) < _MIN_SAMPLES:
        buckets, width = paired(buckets[: len(buckets) // 2 * 2]), width * 2
    # A load takes a few rounds of requests to settle from its opening burst.
    round_s = next(filter(None, (_median(bucket, "latency_ms") for bucket in buckets)), 0.0) / 1000
    warm_up = max(len(buckets) * _WARM_UP, _WARM_UP_ROUNDS * round_s / width)
    spans = [((start - windows.start) / width, (end - windows.start) / width) for start, end in outages]
    usable = [
        (place, bucket)
        for place, bucket in enumerate(buckets)
        if place >= warm_up and not bucket.busy_pulses and not any(start - 1 < place < end + 1 for start, end in spans)
    ]
    costs: dict[str, Callable[[Bucket], float | None]] = {
        "ttft_ms": lambda bucket: _median(bucket, "ttft_ms"),
        "tpot_ms": lambda bucket: _median(bucket, "tpot_ms"),
    }
    if not any(_median(bucket, "ttft_ms") for _, bucket in usable):
        costs = {"latency_ms": lambda bucket: _median(bucket, "latency_ms")}
    if closed:  # in an open loop the schedule sets the throughput
        costs["output_tokens_per_s"] = lambda bucket: width / bucket.output_tokens if bucket.output_tokens else None
    found: list[Json] = []
    for metric, cost in costs.items():
        points = [Point(place, value, bucket) for place, bucket in usable if (value := cost(bucket))]
        for end in (*sorted({int(start) for start, _ in spans}), math.inf):
            if change := _change(metric, [point for point in points if point.place < end]):
                onset, shape, before, after, growth = change
                if growth >= min(_SMALLEST, max(max_decay, 0.05)):
                    if metric == "output_tokens_per_s":
                        before, after = 1 / before, 1 / after
                    found.append(
                        {
                            "metric": metric,
                            "change": round(growth, 3),
                            "onset_s": round(windows.start + onset * width, 3),
                            "shape": shape,
                            "baseline": round(before, 3),
                            "latest": round(after, 3),
                        }
                    )
    return max(found, key=lambda decay: decay["change"], default=None)


def _median(bucket: Bucket, measure: str) -> float | None:
    digest = bucket.digests[measure]
    return None if digest.is_empty() else digest.median()


def _change(metric: str, points: list[Point]) -> tuple[float, str, float, float, float] | None:
    """Fit a step and a slope from every possible onset, and keep the closest."""
    if len(points) < 2 * _MIN_SIDE + 2:
        return None
    raw = [point.cost for point in points]
    # A median of three removes lone spikes and leaves steps and slopes as they are.
    costs = [median(raw[max(0, min(n - 1, len(raw) - 3)) :][:3]) for n in range(len(raw))]
    fits = []
    for split in range(1, len(points) - _MIN_SIDE + 1):
        onset = points[split].place
        slope = [max(0.0, point.place - onset + 1) for point in points]
        fits.append((*_fit([x / slope[-1] for x in slope], costs), split, onset - 0.5, "slope"))
        if split >= _MIN_SIDE:
            fits.append((*_fit([float(n >= split) for n in range(len(points))], costs), split, onset, "step"))
    _, base, rise, split, onset_place, shape = min(fits)
    edge = max(split, _MIN_SIDE)
    before, after = max(base, median(costs[:edge]) if shape == "step" else min(costs[:edge])), base + rise
    after = min(after, max(costs[-_MIN_SIDE:]))  # it must still be there at the end
    # Noise is measured between neighbours, where a trend hardly shows.
    steps = [abs(math.log(later / earlier)) for earlier, later in pairwise(raw)]
    noise = max(median(steps) / 0.95, fmean(sorted(steps)[:-1]) / 1.13)
    error = noise * math.sqrt(1 / edge + (1 if shape == "step" else 3) / (len(points) - split))
    if after <= before or math.log(after / before) < _SIGNIFICANCE * error or after - before < _FLOOR_MS.get(metric, 0):
        return None
    early, late = (
        points[:edge],
        points[split:] if shape == "step" else points[-max(_MIN_SIDE, (len(points) - split) // 4) :],
    )
    if metric == "output_tokens_per_s" and _mean_latency(late) - _mean_latency(early) < _FLOOR_MS["latency_ms"]:
        return None  # fewer tokens with answers as quick as ever: the client, not the server
    return onset_place, shape, before, after, after / before / _heavier(metric, early, late) - 1


def _fit(xs: list[float], ys: list[float]) -> tuple[float, float, float]:
    """Weighted least squares for y = base + rise * x. Noise grows with the value, so errors are relative."""
    weights = [1 / y**2 for y in ys]
    mean_x, mean_y = fmean(xs, weights), fmean(ys, weights)
    rows = list(zip(xs, ys, weights, strict=True))
    rise = sum(w * (x - mean_x) * (y - mean_y) for x, y, w in rows) / sum(w * (x - mean_x) ** 2 for x, _, w in rows)
    base = mean_y - rise * mean_x
    return sum(w * (y - base - rise * x) ** 2 for x, y, w in rows), base, rise


def _mean_latency(points: list[Point]) -> float:
    return fmean(point.window.digests["latency_ms"].mean() for point in points)


def _heavier(metric: str, early: list[Point], late: list[Point]) -> float:
    """How much of a slowdown the workload itself could explain, as when a file's rows grow longer."""

    def growth(tokens: Callable[[Bucket], int]) -> float:
        before, after = (sum(tokens(p.window) for p in side) / sum(p.window.ok for p in side) for side in (early, late))
        return after / before if before and after else 1.0

    prompts, answers = growth(lambda window: window.input_tokens), growth(lambda window: window.output_tokens)
    if metric == "output_tokens_per_s":
        return max(1.0, prompts, prompts / answers)
    return max(1.0, prompts, 1.0 if metric == "tpot_ms" else answers)
