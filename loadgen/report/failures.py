"""The `failure` of a summary or an incident, put together from the journal."""

from msgspec.structs import replace

from loadgen.model.events import PreflightFailed
from loadgen.model.failure import Aftermath, Failure
from loadgen.model.judgement import Judgement
from loadgen.model.record import Record
from loadgen.model.summary import Outage
from loadgen.report.words.reasons import explain
from loadgen.store.fold import Fold
from loadgen.store.tally import Tally
from loadgen.verdict.blame import crash_incident
from loadgen.verdict.last_words import fatal_line
from loadgen.verdict.run import RunVerdict
from loadgen.verdict.windows import OUTAGE_LEAD_S

LOG_LINES = 20  # a summary holds a stack trace's worth. The incident has more.


def describe_failure(record: Record | None, after: Aftermath) -> Failure:
    """A failed request and what the probe after it found. Without a request, the probe is the failure."""
    failure = Failure(
        outcome=after.outcome,
        message=after.message,
        server_after=after.state,
        probe_message=after.message,
        health=after.health,
        server_exit=after.server_exit,
        server_said=None if after.state == "recovered" else fatal_line(after.log_tail),
        log_tail=after.log_tail[-LOG_LINES:],
    )
    if not record:
        return failure
    return replace(
        with_error_of(record, failure),
        at_s=round(record.onset_s, 3),
        in_flight=record.in_flight,
        prompt_tokens_in_flight=record.prompt_tokens_in_flight,
    )


def with_error_of(record: Record, failure: Failure) -> Failure:
    return replace(
        failure,
        outcome=record.outcome,
        message=record.error,
        check=record.check,
        excerpt=record.excerpt,
        status=record.status,
        headers=record.headers,
        kind=record.kind,
        varied=record.varied,
    )


def run_failure(fold: Fold, verdict: RunVerdict) -> Failure | None:
    if worst := verdict.worst:  # a soak goes on after a chance error in preflight, and what it meets then matters more
        return trial_failure(fold, worst.tally, worst.judgement, verdict.outages)
    if fold.preflight_failure:
        return _preflight_failure(fold, fold.preflight_failure)
    return None


def trial_failure(fold: Fold, tally: Tally, judgement: Judgement, outages: list[Outage]) -> Failure:
    failure = describe_failure(judgement.record, _aftermath(tally, judgement, outages))
    if said := explain(judgement):
        failure.outcome = judgement.reason
        failure.message = said.message
    if not judgement.record:
        failure.at_s = judgement.at_s or round(tally.last_s, 3)
    if not failure.in_flight:
        failure.in_flight = tally.stats.peak_in_flight
        failure.prompt_tokens_in_flight = tally.stats.peak_prompt_tokens
    failure.reason = judgement.reason
    failure.concurrency = tally.start.concurrency
    failure.depends_on = fold.conclusions.depends_on or None
    failure.metrics = tally.onset.metrics if tally.onset else None
    failure.incident = crash_incident(fold, tally, judgement, outages) or _incident(fold, tally.start.trial)
    return failure


def _preflight_failure(fold: Fold, event: PreflightFailed) -> Failure:
    failure = describe_failure(event.record, event.aftermath)
    return replace(
        failure, reason=event.reason, concurrency=1, depends_on=event.depends_on, incident=_incident(fold, 0)
    )


def _aftermath(tally: Tally, judgement: Judgement, outages: list[Outage]) -> Aftermath:
    """In a soak, the probe that matters is the one of the outage that followed, not the closing one."""
    at_s = judgement.record.onset_s if judgement.record else judgement.at_s
    for outage in reversed(outages):
        if at_s is not None and outage.start_s - OUTAGE_LEAD_S <= at_s <= outage.end_s:
            return outage.probe
    return tally.probe.aftermath if tally.probe else Aftermath()


def _incident(fold: Fold, trial: int) -> str | None:
    """The trial's own. Past the cap on incidents it has none, and the run's first stands in."""
    own = [incident for incident in fold.incidents if incident.trial == trial]
    return next((incident.folder for incident in (*own, *fold.incidents)), None)
