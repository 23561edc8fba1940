"""When the requests of an open loop are due."""

import random
from collections.abc import Iterator
from itertools import accumulate, count

# The gaps are gamma-distributed. A shape of 1 is a Poisson process; 1/9 makes them vary three times as much.
_SHAPES = {"poisson": 1.0, "bursty": 1 / 9}


def arrival_times(pattern: str, rate: float, seed: str) -> Iterator[float]:
    if pattern == "constant":
        return (n / rate for n in count())
    rng, shape = random.Random(seed), _SHAPES[pattern]
    return accumulate((rng.gammavariate(shape, 1 / (rate * shape)) for _ in count()), initial=0.0)
