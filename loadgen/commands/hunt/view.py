"""The story of a hunt. It has no trials: its verdict rests on what it found."""

from msgspec.structs import replace

from loadgen.commands.hunt.describe import unexplained
from loadgen.error_text import signature
from loadgen.errors import StopReason
from loadgen.model.failure import Failure
from loadgen.model.judgement import NoUsableAnswer
from loadgen.model.record import BROKEN, FAILURES
from loadgen.model.run import Run
from loadgen.model.summary import Doubt, Summary, Totals
from loadgen.report.command import RESTART_PLACEHOLDER, CommandReport, Standing, Tile, can_go_on, needs_restart
from loadgen.report.commandline import REACH, flags, loadgen_line
from loadgen.report.failures import add_gateway
from loadgen.report.hunt import (
    NO_ANSWER,
    NO_EPISODE,
    coverage_of,
    known_counts,
    left_open_text,
    not_looked_into,
    numbered,
    pairs,
    supported_pairs,
    turned_away,
)
from loadgen.report.reasons import no_usable_answer
from loadgen.repro.case import script_command
from loadgen.store.hunt import HuntLog
from loadgen.store.state import RunState
from loadgen.units import plural, show_duration
from loadgen.verdict.run import is_mostly_unusable

_COUNTED = FAILURES - {"throttled"}  # a hunt pushes hard, and a server may say no
# A healthy server never gives these outcomes. It can time out when it is slow, and its model can end early.
_NEVER_HARMLESS = BROKEN | {"server_error", "malformed", "corrupted", "empty"}
_MOST_TIME_THROTTLED = 0.1  # of the hunt, at its end, with no request served
_MOST_REQUESTS_THROTTLED = 0.9
_ENDINGS: dict[str, str] = {
    StopReason.COMPLETED: "ended",
    StopReason.RUNNING: "is still going",
    StopReason.KILLED: "was killed",
}


class HuntReport(CommandReport):
    has_trials = False
    measures = False
    resumable = True
    page = "hunt.html"

    def complete(self, summary: Summary, state: RunState) -> None:
        hunt = state.hunt
        summary.findings = [found.finding for _, found in sorted(hunt.findings.items())]
        summary.unconfirmed = [suspected.unconfirmed for _, suspected in sorted(hunt.unconfirmed.items())]
        summary.known = [rechecked.known for _, rechecked in sorted(hunt.known.items())]
        summary.coverage = coverage_of(hunt)
        summary.totals = _totals(summary.totals, hunt)
        blamed = {signature(each.message) for each in (*summary.findings, *summary.unconfirmed)}
        for group in summary.errors:
            if group.signature in blamed:  # a bug may be worded as a refusal
                group.counted = group.count
        explained = {each.check for each in (*summary.findings, *summary.unconfirmed)}.union(state.habits)
        summary.warnings += [unexplained(check) for check in sorted(state.not_repeated - explained)]
        if failure := _first_failure(hunt):
            summary.verdict = "failed"
            summary.failure = failure
            add_gateway(summary, state)
        elif summary.stop_reason == StopReason.COMPLETED and not summary.failure and not summary.doubt:
            _judge_empty_handed(summary, hunt)

    def standing(self, state: RunState, now_s: float) -> Standing:
        hunt = state.hunt
        parts = []
        done = None
        if duration := state.asked.duration:
            left_s = round(duration - now_s)
            parts.append(f"{show_duration(left_s)} left" if left_s > 0 else "time is up")
            done = min(1.0, now_s / duration)
        if pairs := supported_pairs(hunt):
            parts += [plural(hunt.episodes, "episode"), f"{len(pairs & hunt.pairs):,} of {len(pairs):,} pairs"]
        elif hunt.episodes:
            parts.append(plural(hunt.episodes, "episode"))
        parts += [plural(len(state.restarts), "restart"), plural(len(hunt.findings), "finding")]
        settled = [numbered(found.finding) for found in hunt.findings.values() if found.stored_finding.finished]
        unshrunk = [numbered(found.finding) for found in hunt.findings.values() if not found.stored_finding.finished]
        return Standing(", ".join(parts), done, settled, unshrunk)

    def headline(self, summary: Summary) -> str:
        found = len(summary.findings or ())
        failing = sum(suspect.fails for suspect in summary.unconfirmed or ())
        if not found and not failing:
            return super().headline(summary)
        parts = []
        if found:
            parts.append(plural(found, "new finding" if summary.known else "finding"))
        if failing:
            parts.append(plural(failing, "unconfirmed failure"))
        how = _ENDINGS.get(summary.stop_reason, "was stopped")
        return f"The hunt {how} after {_length(summary)}, with {' and '.join(parts)}."

    def passed(self, summary: Summary) -> str:
        nothing = "nothing new" if summary.known else "nothing"
        tried = f", having tried {pairs(summary.coverage)}" if summary.coverage else ""
        return f"The hunt found {nothing} in {_length(summary)}{tried}."

    def unended(self, summary: Summary) -> str:
        nothing = "no new finding" if summary.known else "no finding"
        return f"{nothing} in {plural(summary.totals.requests, 'request')}"

    def evidence(self, summary: Summary) -> list[str]:
        if not summary.coverage or not summary.totals.requests:
            return []
        sent = f"{plural(summary.totals.requests, 'request')} in {plural(summary.coverage.episodes, 'episode')}"
        parts = [f"{sent}, with {plural(summary.restarts, 'restart')}." if summary.restarts else f"{sent}."]
        if strays := sum(not (suspect.fails or suspect.is_open) for suspect in summary.unconfirmed or ()):
            parts.append(f"{plural(strays, 'error')} showed only once.")
        if summary.known:
            parts.append(known_counts(summary.known))
        return parts

    def next_command(self, summary: Summary, run: Run) -> str | None:
        failure = summary.failure
        if can_go_on(summary) or not failure or not (summary.findings or summary.unconfirmed):
            return super().next_command(summary, run)
        for finding in summary.findings or ():
            if finding.script:
                return script_command(f"{summary.run_dir}/{finding.folder}/repro.py", run)
        restart = RESTART_PLACEHOLDER if needs_restart(run, failure) else ()
        return loadgen_line(
            "shrink", f"{summary.run_dir}/{failure.incident}", summary.url, *flags(run, REACH), *restart
        )

    def tiles(self, summary: Summary) -> list[Tile]:
        coverage = summary.coverage
        if not coverage or not summary.totals.requests:
            return []
        return [
            ("new findings" if summary.known else "findings", f"{len(summary.findings or ()):,}"),
            ("feature pairs", f"{coverage.pairs_tried:,} of {coverage.pairs_total:,}"),
            ("episodes", f"{coverage.episodes:,}"),
            ("requests", f"{summary.totals.requests:,}"),
            ("restarts", f"{summary.restarts:,}"),
        ]


def _totals(empty: Totals, hunt: HuntLog) -> Totals:
    """No timings: episodes differ too much for a percentile to mean anything."""
    return replace(
        empty,
        requests=hunt.outcomes.total(),
        outcomes=dict(hunt.outcomes.most_common()),
        failures=sum(hunt.outcomes[outcome] for outcome in _COUNTED),
        input_tokens=hunt.input_tokens,
        output_tokens=hunt.output_tokens,
    )


def _first_failure(hunt: HuntLog) -> Failure | None:
    for _, found in sorted(hunt.findings.items()):
        return replace(found.failure, incident=found.finding.folder)
    for _, suspected in sorted(hunt.unconfirmed.items()):
        if suspected.unconfirmed.fails:
            return replace(suspected.failure, incident=suspected.unconfirmed.folder)
    return None


def _judge_empty_handed(summary: Summary, hunt: HuntLog) -> None:
    """Finding nothing is a pass only if the server was really tried, and nothing that was seen is left open."""
    if doubt := _doubt(summary, hunt):
        summary.stop_reason, summary.doubt = doubt
    else:
        summary.verdict = "passed"


def _doubt(summary: Summary, hunt: HuntLog) -> tuple[str, Doubt] | None:
    totals = summary.totals
    throttled = [group for group in summary.errors if group.outcome == "throttled"]
    ended_throttled = any(group.last_s > hunt.served_s for group in throttled)
    long_unserved = ended_throttled and summary.duration_s - hunt.served_s > _MOST_TIME_THROTTLED * summary.duration_s
    mostly_throttled = totals.outcomes.get("throttled", 0) > _MOST_REQUESTS_THROTTLED * totals.requests
    if throttled and (long_unserved or mostly_throttled):
        return StopReason.QUOTA, turned_away(throttled[0])
    if left_open := [suspect for suspect in summary.unconfirmed or () if suspect.is_open]:
        return StopReason.UNCONFIRMED, left_open_text(left_open[0])
    errors = [group for group in summary.errors if group.counted and group.outcome in _NEVER_HARMLESS]
    if errors and not (summary.unconfirmed or summary.known):
        return StopReason.UNCONFIRMED, not_looked_into(errors[0])
    if not hunt.episodes:
        return StopReason.COMPLETED, NO_EPISODE
    if not totals.ok:
        return StopReason.NO_OK_REQUEST, NO_ANSWER
    if is_mostly_unusable(hunt.unusable, totals.ok):
        return StopReason.NO_USABLE_ANSWER, no_usable_answer(NoUsableAnswer(hunt.unusable, totals.ok, "empty,garbage"))
    return None


def _length(summary: Summary) -> str:
    return show_duration(max(1, round(summary.duration_s)))
