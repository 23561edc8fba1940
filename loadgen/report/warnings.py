"""The summary's `warnings`: those that were logged, and those that only the whole journal shows."""

from collections import Counter

from loadgen.report.words import answers, notices, reasons
from loadgen.store.fold import Fold
from loadgen.verdict.buffering import is_buffered
from loadgen.verdict.lag import delay_of
from loadgen.verdict.ramp import judge_in_run

# Runs from before the inquests listed what the idle server did, and only this was excused by it.
_HABITS = ("degenerate",)


def warnings_of(fold: Fold, skipped: Counter[str]) -> list[str]:
    damage = [notices.damaged_lines(name, line) for name, line in fold.damage.items()]
    of_requests = [*_of_rows(fold, skipped), *_of_lengths(fold), *_of_answers(fold)]
    return [*fold.notices, *damage, *of_requests, *_of_streams(fold), *_of_client(fold)]


def _of_rows(fold: Fold, skipped: Counter[str]) -> list[str]:
    found = [
        notices.skipped(reason, skipped[reason], fold.skip_examples.get(reason))
        for reason in notices.SKIP_REASONS
        if skipped[reason]
    ]
    if fold.clipped:
        found.append(notices.clipped(fold.clipped))
    for tally in fold.tallies:
        if refused := tally.first_excused.get("too_long"):
            return [*found, notices.underestimated(refused.said)]
    return found


def _of_lengths(fold: Fold) -> list[str]:
    answered = [tally for tally in fold.tallies if tally.start.length and tally.stats.ok]
    return [notices.CUTS_UNSEEN] if answered and not any(tally.stats.counted for tally in answered) else []


def _of_answers(fold: Fold) -> list[str]:
    idle = fold.run.calibration.idle_warnings if fold.run.calibration else []
    # A ramp of lengths does count a prompt that was cut.
    is_cut = any(tally.start.length and judge_in_run(fold, tally).reason == "cut" for tally in fold.tallies)
    return [
        answers.not_blamed(check, group.count, group.example, habit=bool(fold.habits.get(check)))
        for check, group in fold.groups.warnings.items()
        if not (check in _HABITS and check in idle) and not (check == "usage" and is_cut)
    ]


def _of_streams(fold: Fold) -> list[str]:
    buffered = any(is_buffered(tally.stats, delay_of(tally)) for tally in fold.tallies)
    found = [reasons.buffered_notice()] if buffered else []
    return [*found, notices.READ_IN_BATCHES] if any(tally.batched for tally in fold.tallies) else found


def _of_client(fold: Fold) -> list[str]:
    busy = [tally for tally in fold.standing if tally.saturated]
    if not busy:
        return []
    return [notices.client_busy(max(tally.lag_ms for tally in busy), max(tally.cpu for tally in busy))]
