"""What a ramp's highest passing level delivered, and what stops the next."""

import math

from loadgen.model.summary import Capacity, Summary, TrialSummary
from loadgen.model.trial import RAMP_PHASES

_FAIR = {phase.name for phase in RAMP_PHASES if not phase.resent}


def fair_trials(summary: Summary) -> list[TrialSummary]:
    """Those that were a fair sample of their level."""
    return [trial for trial in summary.trials if trial.phase in _FAIR]


def capacity_of(summary: Summary) -> Capacity | None:
    level = summary.highest_passing_level
    passed = [trial for trial in fair_trials(summary) if trial.level == level and trial.verdict == "passed"]
    if not (level and passed):
        return None
    trial = max(passed, key=lambda trial: trial.ok)
    return Capacity(
        level=level,
        trial=trial.trial,
        users=trial.concurrency,
        requests=trial.requests,
        requests_per_s=trial.rate or trial.requests_per_s,
        output_tokens_per_s=_tokens_per_s(trial),
        input_tokens=round(trial.input_tokens / trial.ok, 1),
        output_tokens=round(trial.output_tokens / trial.ok, 1),
        slos=trial.slos,
        breaks_next=_breaks_next(summary),
        band=_band(summary),
    )


def _tokens_per_s(trial: TrialSummary) -> float | None:
    """At a rate that was kept up with, the wait for the last answers is no part of the time."""
    if trial.rate:
        return round(trial.rate * trial.output_tokens / trial.requests, 3)
    return trial.output_tokens_per_s


def _breaks_next(summary: Summary) -> str | None:
    failure = summary.failure
    if not failure:
        return None
    failed = [trial for trial in summary.trials if trial.level == summary.first_failing_level and trial.reason == "slo"]
    missed = [slo.slo for trial in failed for slo in trial.slos if not slo.met]
    return max(missed, key=missed.count) if missed and failure.reason == "slo" else failure.outcome


def _band(summary: Summary) -> tuple[float, float] | None:
    """It reaches over every level that was close or passed after it had failed, and over the boundary itself.

    A pass that a later trial overturned was only too brief.
    """
    trials = fair_trials(summary)
    failed_in = {trial.level: trial.trial for trial in reversed(trials) if trial.verdict == "failed"}
    wavering = {
        trial.level
        for trial in trials
        if trial.verdict == "passed" and trial.trial > failed_in.get(trial.level, math.inf)
    }
    largest = {trial.level: trial for trial in sorted(trials, key=lambda trial: trial.requests)}
    unsure = {level for level, trial in largest.items() if trial.close} | wavering
    if not unsure or (summary.failure and summary.failure.depends_on not in ("load", None)):
        return None
    ends = [level for level in (*unsure, summary.highest_passing_level, summary.first_failing_level) if level]
    return min(ends), max(ends)
