"""The simulated encoder: a vector follows from the words of its input alone, unless a bug has struck."""

import math
import random

from loadgen.sim.generation import Flaw, Generation
from loadgen.sim.language import digest

Vector = list[float]

DIMENSIONS = 32
_JITTER = 1e-4  # in each number, which leaves the cosine within a millionth of 1
_NONSENSE = {Flaw.GARBAGE, Flaw.SALAD}
_HALVED = {Flaw.CUT, Flaw.SHORT}


def embed(generation: Generation, dimensions: int = DIMENSIONS) -> list[Vector]:
    """One for each input, in their order. Where some are lost, they are the last."""
    flaws = generation.flaws
    seeds = [digest(" ".join(words)) for words in generation.inputs]
    if generation.leaked:
        seeds[0] = digest(" ".join(generation.leaked))
    if Flaw.DRIFT in flaws:
        seeds = [random.getrandbits(64) for _ in seeds]
    batched = generation.crowded or len(seeds) > 1
    vectors = [_vector(seed, dimensions, jitter=generation.manner.ties and batched) for seed in seeds]
    if flaws & _NONSENSE:
        vectors = [[math.nan] * dimensions for _ in vectors]
    if Flaw.NAN in flaws:
        vectors[len(vectors) // 2][0] = math.nan
    return vectors[: _kept(len(vectors), flaws)]


def _vector(seed: int, dimensions: int, jitter: bool) -> Vector:
    rng = random.Random(seed)
    numbers = [rng.gauss() for _ in range(dimensions)]
    if jitter:
        numbers = [number + random.uniform(-_JITTER, _JITTER) for number in numbers]
    length = math.hypot(*numbers)
    return [number / length for number in numbers]


def _kept(count: int, flaws: set[Flaw]) -> int:
    if Flaw.EMPTY in flaws:
        return 0
    if flaws & _HALVED:
        return count // 2
    if Flaw.CHOICES in flaws:
        return count - 1
    return count
