"""A long trial is also judged over time: its windows, its outages and its decay."""

from loadgen.model.judgement import Judgement
from loadgen.model.summary import Decay, Outage
from loadgen.store.fold import Fold, OutageSpan
from loadgen.store.rules import Rules
from loadgen.store.timeline import Timeline
from loadgen.verdict.blame import is_tipped_by_outage
from loadgen.verdict.chance import beyond_chance
from loadgen.verdict.decay import find_decay
from loadgen.verdict.slos import window_miss

OUTAGE_LEAD_S = 1.0  # a request that fails this shortly before an outage is the start of it


def outages_of(fold: Fold) -> list[Outage]:
    return [_outage(span, fold.now_s) for span in fold.outages]


def _outage(span: OutageSpan, now_s: float) -> Outage:
    start = span.start
    end_s = now_s if span.end_s is None else span.end_s
    return Outage(
        start_s=start.start_s,
        length_s=round(end_s - start.start_s, 3),
        cause=start.cause,
        recovered=span.end_s is not None,
        outcome=start.outcome,
        message=start.message,
        metrics=start.metrics,
        probe=start.probe,
    )


def decay_of(fold: Fold, outages: list[Outage]) -> Decay | None:
    if not fold.windows:
        return None
    breaks = [(outage.start_s, outage.end_s) for outage in outages]
    breaks += [(gap.start_s, gap.start_s) for gap in fold.gaps]
    # A schedule or the users' pauses set the throughput, which then says nothing of the server.
    paced = bool(fold.asked.rate) or any(tally.start.thinks for tally in fold.tallies)
    return find_decay(fold.windows, breaks, fold.rules.max_decay, closed=not paced)


def judge_over_time(fold: Fold, whole: Judgement, outages: list[Outage], decay: Decay | None) -> Judgement:
    """The earliest failure of any kind, or else `whole`, the judgement of the trial as one."""
    found = []
    if fold.windows and (window := _first_failing(fold.windows, fold.rules)):
        found.append(window)
    if whole.verdict == "failed":
        found.append(whole)
    if outages:
        found.append(Judgement("failed", "outage", at_s=outages[0].start_s))
    if decay and decay.change > fold.rules.max_decay:
        found.append(Judgement("failed", "decay", decay, at_s=decay.onset_s))
    found = [failure for failure in found if not is_tipped_by_outage(fold, failure, outages)]

    def began_s(failure: Judgement) -> float:
        if failure.record:  # a request's own failure says more than the outage that it was the start of
            return failure.record.onset_s - OUTAGE_LEAD_S
        return failure.at_s or fold.now_s

    return min(found, key=began_s, default=whole)


def _first_failing(windows: Timeline, rules: Rules) -> Judgement | None:
    """So that a bad stretch is not averaged away."""
    for place, window in enumerate(windows.buckets):
        if window.failures and beyond_chance(window.failures, window.judged, rules.max_error_rate):
            return Judgement("failed", "errors", record=window.first_failure)
        for slo in rules.slos:
            if miss := window_miss(slo, window, windows.start_of(place)):
                return Judgement("failed", "slo", miss, at_s=miss.window_s)
    return None
