"""The story of a load that was held for long."""

from loadgen.model.failure import Failure
from loadgen.model.pattern import DeadPool
from loadgen.model.run import Run
from loadgen.model.summary import Summary
from loadgen.protocols.gateways import says_no_upstream
from loadgen.report.stories.story import Story, Tile, at_load, blamed_kind, ruled_out
from loadgen.store.fold import Fold
from loadgen.units import plural, show_duration
from loadgen.verdict.windows import OUTAGE_LEAD_S

Span = tuple[float, float]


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
            down = [(outage.start_s, outage.end_s) for outage in summary.outages] + _final_hang(summary, fold)
            down_s = sum(end_s - begin_s for begin_s, end_s in down)
            served = _served_share(fold, down)
            if isinstance(pool := summary.pattern, DeadPool):  # its quick refusals would outnumber the answers
                down_s += pool.share * pool.length_s
                served = 1.0
            summary.availability = round(served * max(0.0, 1 - down_s / (fold.now_s - start_s)), 6)

    def failed(self, summary: Summary, failure: Failure, what: str) -> str:
        held = show_duration(summary.time_to_first_failure_s or 0.0)
        return f"The server failed{at_load(summary)} after {held} of load: {what}."

    def evidence(self, summary: Summary) -> list[str]:
        parts = [*ruled_out(summary, "It"), *self.cause(summary.failure)]
        if summary.availability is not None:
            outages = plural(len(summary.outages), "outage")
            parts.append(f"{outages}; {summary.availability:.2%} available, counting time down and lost requests.")
        return parts + blamed_kind(summary)

    def after_a_failure(self, summary: Summary, run: Run, failure: Failure) -> str | None:
        """Advise no shrink if most errors came from a gateway that lost a server. No request is known to cause that."""
        commonest = next(iter(summary.errors), None)
        if commonest and not summary.outages and says_no_upstream(commonest.status, commonest.example or ""):
            return None
        return super().after_a_failure(summary, run, failure)

    def leading_tiles(self, summary: Summary) -> list[Tile]:
        tiles = super().leading_tiles(summary)
        if summary.availability is not None:
            tiles.append(("available", f"{summary.availability:.1%}"))
        return tiles


def _served_share(fold: Fold, down: list[Span]) -> float:
    """Return the share of requests that were served while the server was up. The rest is counted by its time."""
    timeline = fold.timeline
    served = lost = 0
    for place, bucket in enumerate(timeline.buckets):
        served += bucket.ok
        begin_s = timeline.start_of(place)
        if not any(begin_s < end_s and start_s - OUTAGE_LEAD_S < begin_s + timeline.width for start_s, end_s in down):
            lost += bucket.judged - bucket.ok
    return served / (served + lost) if lost else 1.0


def _final_hang(summary: Summary, fold: Fold) -> list[Span]:
    """At the end every user may hang while a probe still gets through. That is no outage, and no service either."""
    served_s = max([tally.last_ok_s for tally in fold.tallies] + [outage.end_s for outage in summary.outages])
    served_s += max(tally.start.lull_s for tally in fold.tallies)  # nobody was asking yet
    hung_s = max(tally.last_hang_s for tally in fold.tallies)
    since_s = max(served_s, fold.windows.start if fold.windows else 0.0)
    return [(since_s, hung_s)] if hung_s > since_s else []
