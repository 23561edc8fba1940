"""Whether a later run is worse than the baseline."""

from dataclasses import dataclass

from loadgen.model.comparison import Gain, NothingToCompare, NotReached, Regression, Slowdown, Unsettled
from loadgen.model.summary import DECIDED, Summary, Verdict
from loadgen.verdict.breaking import breaking_regressions, ends_lower, error_regressions, suspect_regressions
from loadgen.verdict.entrant import Entrant, Shared, shared_levels
from loadgen.verdict.noise import FEWEST_SAMPLES, standard_errors_for
from loadgen.verdict.overall import finishes_sooner, overall_slowdowns, unsettled_slowdown
from loadgen.verdict.reach import fails_gradually, goes_further
from loadgen.verdict.speed import FIGURES, slowdowns


@dataclass(frozen=True)
class Weighed:
    verdict: Verdict
    levels: list[Shared]
    regressions: list[Regression]
    blurred: list[Slowdown]  # by no more than the client's own delay could explain
    gain: Gain | None
    trade_offs: list[Slowdown]  # the price of that gain
    other_slos: bool  # it fails sooner, but by SLOs that the baseline was not held to
    unsettled: Unsettled | None  # why these runs cannot show that the later one is no worse


def weigh(old: Entrant, new: Entrant, tolerance: float, later_runs: int) -> Weighed:
    """`later_runs`: how many are held against this baseline, since each is another chance for a false alarm."""
    levels = shared_levels(old, new)
    breaking = breaking_regressions(old, new, tolerance)
    other_slos = bool(breaking) and _fails_by_other_slos(old, new)
    if other_slos:
        breaking = []
    slower = _slowdowns(levels, tolerance, later_runs)
    clear = [each for each in slower if not each.blurred]
    gain = None if breaking else _gain(old, new, levels, tolerance)
    blurred = [] if gain else [each for each in slower if each.blurred]
    regressions = [*breaking, *([] if gain else clear), *error_regressions(old, new)]
    regressions += suspect_regressions(old, new, tolerance)
    unsettled = None if regressions or gain else _unsettled(old, new, levels, tolerance)
    return Weighed(
        verdict=_verdict(old.summary, new.summary, bool(regressions), bool(blurred or other_slos or unsettled)),
        levels=levels,
        regressions=regressions,
        blurred=blurred,
        gain=gain,
        trade_offs=clear if gain else [],
        other_slos=other_slos,
        unsettled=unsettled,
    )


def _unsettled(old: Entrant, new: Entrant, levels: list[Shared], tolerance: float) -> Unsettled | None:
    if ends_lower(old, new, tolerance):
        return NotReached(old.passing or 0, new.passing or 0)
    # Two ramps have their capacities to go by, and a run that failed has its failure.
    if not (old.is_ramp and new.is_ramp) and old.summary.verdict == new.summary.verdict == "passed":
        if sum(min(shared.old.stats.ok, shared.new.stats.ok) for shared in levels) < FEWEST_SAMPLES:
            return NothingToCompare(shares_level=bool(levels))
    return unsettled_slowdown(levels, tolerance)


def _fails_by_other_slos(old: Entrant, new: Entrant) -> bool:
    missed = {result.slo for trial in new.summary.trials for result in trial.slos if not result.met}
    return old.is_ramp and new.is_ramp and fails_gradually(new) and bool(missed) and missed.isdisjoint(old.slos)


def _slowdowns(levels: list[Shared], tolerance: float, later_runs: int) -> list[Slowdown]:
    errors = standard_errors_for(later_runs * len(levels) * FIGURES)
    each_level = [slower for shared in levels for slower in slowdowns(shared, tolerance, errors)]
    return [*overall_slowdowns(levels, tolerance, later_runs), *each_level]


def _gain(old: Entrant, new: Entrant, levels: list[Shared], tolerance: float) -> Gain | None:
    """More batching makes each request slower and serves more of them. Ramps show whether that paid."""
    if not (old.is_ramp and new.is_ramp):
        return None
    if old.slos == new.slos and goes_further(old, new, tolerance):
        return Gain.CAPACITY
    passed = [shared for shared in levels if shared.both_passed]
    if passed and finishes_sooner(passed[-1], tolerance):
        return Gain.THROUGHPUT
    return None


def _verdict(old: Summary, new: Summary, regressed: bool, in_doubt: bool) -> Verdict:
    if regressed:
        return "failed"
    if in_doubt or new.verdict not in DECIDED or (new.failure and old.verdict not in DECIDED):
        return "inconclusive"
    return "passed"
