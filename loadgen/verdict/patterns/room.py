"""Whether a limit on requests in flight could explain the refusals."""

from bisect import bisect_left, bisect_right
from itertools import accumulate

from loadgen.store.samples import Episode, Span

_RELEASE_S = 0.02  # a server may free a slot this long after its last byte
_TRIMMED = 0.2  # of each end of a served request: loadgen sees it begin early and end late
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
    changes = []
    for span in served:
        margin_s = _TRIMMED * (span.end_s - span.start_s)
        changes += [(span.start_s + margin_s, 1), (span.end_s - margin_s, -1)]
    return max(accumulate(change for _, change in sorted(changes)), default=0)
