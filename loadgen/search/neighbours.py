"""Where a sweep's cell should look first, given what the cells before it found."""

import math
from typing import NamedTuple

# A limit falls with size no faster than a budget of tokens makes it, and does not rise.
_STEEPEST = -1.0
_FLAT = 0.0


class Place(NamedTuple):
    line: tuple[str, ...]  # all of a cell's values but its size
    workload: tuple[str, ...]
    size: float | None


class Found(NamedTuple):
    place: Place
    level: float


def likely_level(place: Place, found: list[Found]) -> float | None:
    """A guess that is too low costs a few trials, and one that is too high may cost a restart. So it leans low."""
    size = place.size
    own = [each for each in found if each.place.line == place.line and each.place.size]
    rivals = [each for each in found if each.place.workload == place.workload]
    if not (size and own):
        return rivals[-1].level if rivals else None
    nearest, *farther = sorted(own, key=lambda each: abs(_stretch(each, size)))
    stretch = _stretch(nearest, size)
    slope = _slope(nearest, farther)
    if slope is None and rivals:
        slope = _slope(rivals[-1], [each for each in found if each.place.line == rivals[-1].place.line])
    if slope is None:
        slope = _STEEPEST if stretch > 0 else _FLAT
    return nearest.level * math.exp(slope * stretch)


def _stretch(known: Found, size: float | None) -> float:
    """From its size to this one, on a log scale."""
    return math.log(size / known.place.size) if size and known.place.size else 0.0


def _slope(one: Found, others: list[Found]) -> float | None:
    """Of level against size on log scales, from `one` to the nearest of the others."""
    apart = [other for other in others if _stretch(one, other.place.size)]
    if not apart:
        return None
    other = min(apart, key=lambda other: abs(_stretch(one, other.place.size)))
    slope = math.log(other.level / one.level) / _stretch(one, other.place.size)
    return min(_FLAT, max(_STEEPEST, slope))
