"""When the requests of an open loop are due."""

import random
from collections.abc import Iterator
from itertools import accumulate, count

# The gaps are gamma-distributed. A shape of 1 is a Poisson process; 1/9 makes them vary three times as much.
_SHAPES = {"poisson": 1.0, "bursty": 1 / 9}


def arrival_times(pattern: str, rate: float, seed: str) -> Iterator[float]:
    """Seconds from the start, without end. The first is 0."""
    if pattern == "constant":
        return (n / rate for n in count())
    rng = random.Random(seed)
    shape = _SHAPES[pattern]
    scale = 1 / (rate * shape)
    gaps = (rng.gammavariate(shape, scale) for _ in count())
    return accumulate(gaps, initial=0.0)
