"""Whether one ramp got further than another, by more than either can be sure of."""

from loadgen.model.summary import SloResult, TrialSummary
from loadgen.verdict.entrant import Entrant

_ROUNDING = 1e-9
_BY_LUCK = ("chance", "history")  # such a failure's level says nothing
_GRADUAL = ("slo", "backlog")  # a figure crept over a line, so a hair's difference moves the level


def fails_gradually(run: Entrant) -> bool:
    failure = run.summary.failure
    return failure is not None and failure.reason in _GRADUAL


def _fails_by_luck(run: Entrant) -> bool:
    failure = run.summary.failure
    return failure is not None and failure.depends_on in _BY_LUCK


def falls_short(old: Entrant, new: Entrant, tolerance: float) -> bool:
    """The later run fails at a level that is clearly within the earlier one's reach."""
    if not new.failing or (_fails_by_luck(old) and _fails_by_luck(new)):
        return False
    if fails_gradually(new) and old.passing:
        lower = (new.passing or 0) < old.passing * (1 - tolerance) + _ROUNDING
        return lower and _brackets_apart(old, new, tolerance)
    # The earlier boundary lies anywhere above its last pass, so that is what the later run must undercut.
    lowest_possible = (old.passing or 0) + (1 if old.axis.whole else 0)
    return new.failing < lowest_possible and new.failing < lowest_possible * (1 - tolerance) + _ROUNDING


def _brackets_apart(old: Entrant, new: Entrant, tolerance: float) -> bool:
    sure_to_pass = min([old.passing or 0, *_band(old)])
    sure_to_fail = max([new.failing or 0, *_band(new)])
    if sure_to_fail != sure_to_pass:
        return sure_to_fail < sure_to_pass
    # They touch, so the figures at that level decide.
    return not (_band(old) or _band(new) or misses_narrowly(old, new, sure_to_fail, tolerance))


def _band(run: Entrant) -> tuple[float, ...]:
    return (run.capacity and run.capacity.band) or ()


def goes_further(old: Entrant, new: Entrant, tolerance: float) -> bool:
    """The later run passes above the earlier one's limit. With no SLO to hold it to, it must deliver as much too."""
    if not (old.failing and new.capacity) or _fails_by_luck(old) or new.capacity.level <= (old.passing or 0):
        return False
    if new.slos or new.axis.length or not old.capacity:
        return True
    return (new.capacity.output_tokens_per_s or 0) >= (old.capacity.output_tokens_per_s or 0) * (1 - tolerance)


def misses_narrowly(old: Entrant, new: Entrant, level: float | None, tolerance: float) -> bool:
    """At that level the later run misses SLOs that the earlier one met, with figures that are much the same."""
    met = _largest_trial(old, level, "passed")
    missed = _largest_trial(new, level, "failed")
    if not (met and missed and missed.reason == "slo" and old.slos == new.slos):
        return False
    before = {result.slo: result for result in met.slos}
    misses = [result for result in missed.slos if not result.met]
    return bool(misses) and all(_is_alike(before.get(result.slo), result, tolerance) for result in misses)


def _largest_trial(run: Entrant, level: float | None, verdict: str) -> TrialSummary | None:
    trials = [trial for trial in run.summary.trials if trial.level == level and trial.verdict == verdict]
    return max(trials, key=lambda trial: trial.requests, default=None)


def _is_alike(old: SloResult | None, new: SloResult, tolerance: float) -> bool:
    if old is None or old.value is None or new.value is None:
        return False
    if not new.statistic:  # a floor on throughput
        return new.value >= old.value * (1 - tolerance)
    overlap = old.high is not None and new.low is not None and new.low <= old.high
    return overlap or new.value <= old.value * (1 + tolerance)
