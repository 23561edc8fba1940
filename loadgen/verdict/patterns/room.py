"""Whether a limit on requests in flight could explain the refusals."""

import math
from bisect import bisect_left, bisect_right
from itertools import accumulate

from loadgen.store.samples import Episode, Span

_RELEASE_S = 0.02  # a server may free a slot this long after its last byte
_TRIMMED = 0.2  # of each end of a served request: loadgen sees it begin early and end late
_BRIEF_S = 0.01
_OFTEN = 0.7  # as a quantile
_WELL_BELOW = 0.75  # of the peak, since a limit on tokens lets in more requests at some times than at others
_FEWEST = 3
_LEAST_SHARE = 0.01


def refused_with_room(episode: Episode) -> bool:
    """Requests were turned away while the server held clearly fewer than it did at other times."""
    starts = sorted(span.start_s for span in episode.served)
    ends = sorted(span.end_s for span in episode.served)
    peak = _peak(episode.served)

    def most_held(refusal: Span) -> int:
        return bisect_right(starts, refusal.end_s) - bisect_left(ends, refusal.start_s - _RELEASE_S)

    refusals = episode.refused.items
    with_room = sum(0 < refusal.in_flight <= peak or most_held(refusal) < _WELL_BELOW * peak for refusal in refusals)
    return with_room >= max(_FEWEST, _LEAST_SHARE * len(refusals))


def _peak(served: list[Span]) -> int:
    """The most that it surely held together: once for long, or briefly time and again."""
    if not served:
        return 0
    briefly = _held_on_arrival(served, _BRIEF_S)
    return max(_held_on_arrival(served, math.inf)[-1], briefly[int(_OFTEN * (len(briefly) - 1))])


def _held_on_arrival(served: list[Span], widest_margin_s: float) -> list[int]:
    """For each request, itself included. In rising order."""
    changes = []
    for span in served:
        margin_s = min(_TRIMMED * (span.end_s - span.start_s), widest_margin_s)
        changes += [(span.start_s + margin_s, 1), (span.end_s - margin_s, -1)]
    steps = [step for _, step in sorted(changes)]
    return sorted(held for step, held in zip(steps, accumulate(steps), strict=True) if step > 0)
