"""summary.json: the run's verdict and figures, derived from the fold."""

from collections import Counter

from msgspec.structs import asdict

from loadgen.model.events import IncidentOpened
from loadgen.model.judgement import Judgement
from loadgen.model.slo import Slo
from loadgen.model.summary import ClientHealth, Doubt, IncidentSummary, KindSummary, SloResult, Summary, TrialSummary
from loadgen.protocols.gateways import page_text
from loadgen.report.checks import check_states
from loadgen.report.failures import run_failure
from loadgen.report.gateway import add_gateway
from loadgen.report.stories.story import Story
from loadgen.report.warnings import warnings_of
from loadgen.report.words.reasons import explain
from loadgen.store.fold import Fold
from loadgen.store.stats import figures
from loadgen.store.tally import Tally
from loadgen.verdict.chance import excluded_rate
from loadgen.verdict.margins import is_close
from loadgen.verdict.run import RunVerdict, judge_run
from loadgen.verdict.samples import interval_of
from loadgen.verdict.slos import slo_value


def summarize(fold: Fold, story: Story, running: bool = False) -> Summary:
    summary = _figures(fold, judge_run(fold, running))
    _add_dialect(summary, fold)
    _add_conclusions(summary, fold)
    add_gateway(summary, fold)
    story.complete(summary, fold)
    summary.exit_code = story.exit_code(summary)
    summary.message = story.headline(summary)
    summary.evidence = " ".join(story.evidence(summary))
    summary.next_command = story.next_command(summary, fold.run)
    return summary


def trial_summary(fold: Fold, tally: Tally, judgement: Judgement) -> TrialSummary:
    stats = tally.stats
    clean = judgement.verdict == "passed" and stats.ok and not stats.failures
    return TrialSummary(
        **asdict(stats.totals(tally.seconds, bool(fold.rules.slos))),
        trial=tally.start.trial,
        phase=tally.start.phase,
        concurrency=tally.start.concurrency,
        rate=tally.start.rate,
        level=tally.start.level or None,
        close=is_close(tally, fold.rules, judgement),
        verdict=judgement.verdict,
        reason=judgement.reason or None,
        error=_error(judgement),
        peak_in_flight=stats.peak_in_flight,
        peak_prompt_tokens_in_flight=stats.peak_prompt_tokens,
        start_s=tally.start.t,
        duration_s=round(tally.seconds, 3),
        send_lateness_ms=figures(tally.lateness),
        slos=[slo_result(slo, tally) for slo in fold.rules.slos],
        rules_out_failure_rate=round(excluded_rate(stats.ok), 6) if clean else None,
        server_after=tally.probe.state if tally.probe else None,
    )


def _figures(fold: Fold, verdict: RunVerdict) -> Summary:
    failure = run_failure(fold, verdict)
    first_failing = failure.concurrency if failure else None
    seconds = sum(tally.seconds for tally in fold.measured)
    skipped = sum((tally.skipped for tally in fold.measured), Counter[str]())
    return Summary(
        command=fold.run.command,
        verdict=verdict.verdict,
        stop_reason=verdict.stop_reason,
        signal=verdict.end.signal or None,
        first_failing_concurrency=first_failing,
        highest_passing_concurrency=verdict.highest_passing(below=first_failing),
        failure=failure,
        doubt=_doubt(verdict),
        totals=fold.totals().totals(seconds, bool(fold.rules.slos)),
        trials=[trial_summary(fold, tally, judgement) for tally, judgement in verdict.trials],
        kinds=_kinds(fold, seconds),
        errors=fold.groups.errors(),
        probe_errors=fold.probe_groups.errors(),
        outages=verdict.outages,
        decay=verdict.decay,
        restarts=len(fold.restarts),
        incidents=[_incident(event) for event in fold.incidents],
        gaps=fold.gaps,
        server_metrics=fold.metrics,
        skipped=dict(skipped),
        clipped=fold.clipped,
        checks=check_states(fold),
        warnings=warnings_of(fold, skipped),
        client=_client(fold),
        url=fold.asked.url,
        seed=fold.run.seed,
        started=fold.run.started,
        duration_s=round(fold.now_s, 3),
        run_dir=str(fold.folder),
    )


def _add_dialect(summary: Summary, fold: Fold) -> None:
    if dialect := fold.run.dialect:
        summary.api = dialect.api
        summary.model = dialect.model
        summary.server = dialect.server
        summary.version = dialect.version


def _add_conclusions(summary: Summary, fold: Fold) -> None:
    found = fold.conclusions
    summary.failure = found.failure or summary.failure
    summary.replay = found.replay
    summary.shrunk = found.shrunk
    summary.finding = found.finding
    summary.minimal = found.minimal
    summary.confirmed = found.confirmed
    summary.limit = found.limit


def _doubt(verdict: RunVerdict) -> Doubt | None:
    if verdict.end.message:
        return Doubt(verdict.end.message, verdict.end.hint)
    return explain(verdict.doubt) if verdict.doubt else None


def _error(judgement: Judgement) -> str | None:
    if judgement.record:
        return judgement.record.error and page_text(judgement.record.error)
    said = explain(judgement)
    return said.message if said else None


def slo_result(slo: Slo, tally: Tally) -> SloResult:
    value = slo_value(slo, tally)
    result = SloResult(
        slo=slo.text, metric=slo.metric, statistic=slo.statistic, limit=slo.limit, value=value, met=slo.holds(value)
    )
    if slo.statistic and value is not None:
        digest = tally.stats.digests[slo.metric]
        result.samples = digest.n_values
        result.low, result.high = interval_of(slo, digest)
    return result


def _kinds(fold: Fold, seconds: float) -> dict[str, KindSummary]:
    kinds = {}
    for name in sorted(fold.kinds):
        kind = KindSummary(**asdict(fold.kinds[name].totals(seconds, bool(fold.rules.slos))))
        variants = {varied: dict(counts) for (of, varied), counts in sorted(fold.groups.variants.items()) if of == name}
        if variants:
            kind.varied = variants
        kinds[name] = kind
    return kinds


def _incident(event: IncidentOpened) -> IncidentSummary:
    return IncidentSummary(
        folder=event.folder,
        trial=event.trial,
        t=event.t,
        outcome=event.outcome,
        signature=event.signature,
        metrics=event.metrics,
    )


def _client(fold: Fold) -> ClientHealth:
    tallies = fold.standing
    return ClientHealth(
        saturated=any(tally.saturated for tally in tallies),
        max_loop_lag_ms=max((tally.lag_ms for tally in tallies), default=None),
        max_cpu=max((tally.cpu for tally in tallies if tally.cpu), default=None),
        resent=fold.resent,
        route="proxy" if fold.asked.proxy else "direct",
        clock="kernel" if any(tally.kernel_clock for tally in tallies) else "process",
        batched_reads=any(tally.batched for tally in tallies),
    )
