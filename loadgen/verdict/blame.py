"""Where some errors are tolerated, a crash or a hang takes the blame from those that came before it."""

from loadgen.model.judgement import Judgement
from loadgen.model.record import BROKEN, SILENT, Record
from loadgen.model.summary import Outage
from loadgen.store.fold import Fold
from loadgen.store.rules import Rules
from loadgen.store.tally import Tally
from loadgen.verdict.chance import beyond_chance

_SIGNS = {"down": BROKEN, "hung": SILENT}  # how a request shows each state of the server


def blamed_request(tally: Tally, rules: Rules) -> Record | None:
    """The first that failed the trial. None if only the probe showed what became of the server."""
    if tally.first_failure and not rules.max_error_rate:
        return tally.first_failure
    if tally.probe and tally.probe.failed:
        return _fatal_request(tally, tally.probe.state, tally.probe.outcome)
    return tally.first_failure


def _fatal_request(tally: Tally, state: str, probe_outcome: str | None) -> Record | None:
    """A tolerated error can come just before the end by luck. So the request must look like the end, or be new."""
    last = tally.survival.last_errors
    signs = _SIGNS.get(state, {probe_outcome})
    new = [record for kind, record in last.items() if kind not in tally.survival.survived]
    alike = [record for record in (*new, *last.values()) if record.outcome in signs]
    return next(iter(alike or new), None)


def is_tipped_by_outage(fold: Fold, failure: Judgement, outages: list[Outage]) -> bool:
    """Whether it blames an error from before the first outage, up to which the errors were within their rate."""
    if not (outages and failure.record and fold.rules.max_error_rate and fold.windows):
        return False
    start_s = outages[0].start_s
    windows = fold.windows
    before = [window for place, window in enumerate(windows.buckets) if windows.start_of(place + 1) <= start_s]
    rate = fold.rules.max_error_rate
    if any(beyond_chance(window.failures, window.judged, rate) for window in before):
        return False
    failures = sum(window.failures for window in before)
    judged = sum(window.judged for window in before)
    return failure.record.onset_s < start_s and failures <= rate * judged


def crash_incident(fold: Fold, tally: Tally, judgement: Judgement, outages: list[Outage]) -> str | None:
    """The folder of the last incident before the server was lost, if tolerated errors may have had earlier ones."""
    if not fold.rules.max_error_rate:
        return None
    if outages:
        began_s = judgement.record.onset_s if judgement.record else judgement.at_s
        if began_s is None or began_s < outages[0].start_s:
            return None
        until_s = outages[0].end_s
    elif tally.probe and tally.probe.failed:
        until_s = fold.now_s
    else:
        return None
    own = [incident for incident in fold.incidents if incident.trial == tally.start.trial and incident.t <= until_s]
    return own[-1].folder if own else None
