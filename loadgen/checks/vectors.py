"""Embeddings that are missing, misshapen or not numbers."""

import math

from loadgen.checks.check import Answered


def find_broken(answered: Answered) -> str | None:
    vectors = answered.answer.vectors
    if not vectors:
        return None
    if len(vectors.places) != vectors.wanted:
        return f"{len(vectors.places)} vectors for {vectors.wanted} inputs"
    if set(vectors.places) != set(range(vectors.wanted)):
        return "the indexes of the vectors are not those of the inputs"
    if len(vectors.sizes) > 1 or 0 in vectors.sizes:
        return f"vectors have had the sizes {sorted(vectors.sizes)}"
    if not all(map(math.isfinite, vectors.lengths)):
        return "a vector holds NaN, null or infinity"
    return None


def find_zero(answered: Answered) -> str | None:
    """Some servers give one for an input that has no tokens."""
    vectors = answered.answer.vectors
    return "a vector is all zeros" if vectors and 0 in vectors.lengths else None


def find_alike(answered: Answered) -> str | None:
    """Inputs that are cut to the same opening rightly get the same."""
    vectors = answered.answer.vectors
    return "different inputs have the same vector" if vectors and vectors.all_alike else None
