"""The story of a load that was held for long."""

from loadgen.model.failure import Failure
from loadgen.model.pattern import DeadPool
from loadgen.model.summary import Summary
from loadgen.report.stories.story import Story, Tile, at_load, blamed_kind, ruled_out
from loadgen.store.fold import Fold
from loadgen.units import plural, show_duration


class SoakStory(Story):
    resumable = True

    def complete(self, summary: Summary, fold: Fold) -> None:
        start_s = fold.windows.start if fold.windows else fold.now_s
        summary.time_to_first_failure_s = None
        summary.availability = None
        summary.window_s = round(fold.windows.width, 3) if fold.windows else None
        if summary.failure:
            summary.time_to_first_failure_s = round(max(0.0, (summary.failure.at_s or 0) - start_s), 3)
        if fold.now_s > start_s:
            down_s = sum(outage.length_s for outage in summary.outages) + _hung_s(summary, fold)
            if isinstance(pool := summary.pattern, DeadPool):
                down_s += pool.share * pool.length_s
            summary.availability = round(max(0.0, 1 - down_s / (fold.now_s - start_s)), 6)

    def failed(self, summary: Summary, failure: Failure, what: str) -> str:
        held = show_duration(summary.time_to_first_failure_s or 0.0)
        return f"The server failed{at_load(summary)} after {held} of load: {what}."

    def evidence(self, summary: Summary) -> list[str]:
        parts = [*ruled_out(summary, "It"), *self.cause(summary.failure)]
        if summary.availability is not None and isinstance(summary.pattern, DeadPool):
            parts.append(f"Counting the share that was lost, it was {summary.availability:.2%} available.")
        elif summary.availability is not None:
            parts.append(f"{plural(len(summary.outages), 'outage')}; available {summary.availability:.2%} of the time.")
        return parts + blamed_kind(summary)

    def leading_tiles(self, summary: Summary) -> list[Tile]:
        tiles = super().leading_tiles(summary)
        if summary.availability is not None:
            tiles.append(("available", f"{summary.availability:.1%}"))
        return tiles


def _hung_s(summary: Summary, fold: Fold) -> float:
    """At the end every user may hang while a probe still gets through. That is no outage, and no service either."""
    served_s = max([tally.last_ok_s for tally in fold.tallies] + [outage.end_s for outage in summary.outages])
    served_s += max(tally.start.lull_s for tally in fold.tallies)  # nobody was asking yet
    hung_s = max(tally.last_hang_s for tally in fold.tallies)
    return max(0.0, hung_s - max(served_s, fold.windows.start if fold.windows else 0.0))
