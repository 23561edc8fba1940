"""The `failure` of a summary or an incident, put together from the journal."""

from collections.abc import Collection

from msgspec.structs import asdict, replace

from loadgen.config.parse import judging_of
from loadgen.error_text import signature
from loadgen.model.endpoint import Job
from loadgen.model.events import PreflightFailed
from loadgen.model.failure import Aftermath, Failure, Incident, IncidentFailure, IncidentRequest, Witness
from loadgen.model.judgement import Judgement
from loadgen.model.record import Record
from loadgen.model.request import has_waves
from loadgen.model.run import Run
from loadgen.model.summary import DeadPool, Outage, RateLimit, Summary
from loadgen.protocols.bodies import holds_user_text
from loadgen.protocols.faults import is_gateways_own, page_text, who_answered
from loadgen.report.reasons import explain
from loadgen.store.flight import Scene
from loadgen.store.state import RunState
from loadgen.store.trial import TrialStats
from loadgen.verdict.patterns import Explained, explain_errors
from loadgen.verdict.run import OUTAGE_LEAD_S, RunVerdict
from loadgen.verdict.server_log import fatal_line
from loadgen.verdict.trial import crash_incident
from loadgen.version import __version__

HOLDS_OWN_PROMPTS = "This incident holds your own prompts. Read bodies/ before you share it."


# The `failure` of a summary or an incident, put together from the journal.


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


def run_failure(state: RunState, verdict: RunVerdict) -> Failure | None:
    if worst := verdict.worst:  # a soak goes on after a chance error in preflight, and what it meets then matters more
        return trial_failure(state, worst.trial_stats, worst.judgement, verdict.outages)
    if state.preflight_failure:
        return _preflight_failure(state, state.preflight_failure)
    return None


def trial_failure(state: RunState, trial_stats: TrialStats, judgement: Judgement, outages: list[Outage]) -> Failure:
    failure = describe_failure(judgement.record, _aftermath(trial_stats, judgement, outages))
    if said := explain(judgement):
        failure.outcome = judgement.reason
        failure.message = said.message
    if not judgement.record:
        failure.at_s = judgement.at_s or round(trial_stats.last_s, 3)
    if not failure.in_flight:
        failure.in_flight = trial_stats.stats.peak_in_flight
        failure.prompt_tokens_in_flight = trial_stats.stats.peak_prompt_tokens
    failure.reason = judgement.reason
    failure.concurrency = trial_stats.start.concurrency
    failure.depends_on = state.conclusions.depends_on or None
    failure.metrics = trial_stats.onset.metrics if trial_stats.onset else None
    failure.incident = crash_incident(state, trial_stats, judgement, outages) or _incident(
        state, trial_stats.start.trial
    )
    return failure


def _preflight_failure(state: RunState, event: PreflightFailed) -> Failure:
    failure = describe_failure(event.record, event.aftermath)
    return replace(
        failure, reason=event.reason, concurrency=1, depends_on=event.depends_on, incident=_incident(state, 0)
    )


def _aftermath(trial_stats: TrialStats, judgement: Judgement, outages: list[Outage]) -> Aftermath:
    """In a soak, the probe that matters is the one of the outage that followed, not the closing one."""
    at_s = judgement.record.onset_s if judgement.record else judgement.at_s
    for outage in reversed(outages):
        if at_s is not None and outage.start_s - OUTAGE_LEAD_S <= at_s <= outage.end_s:
            return outage.probe
    return trial_stats.probe.aftermath if trial_stats.probe else Aftermath()


def _incident(state: RunState, trial: int) -> str | None:
    """The trial's own. Past the cap on incidents it has none, and the run's first stands in."""
    own = [incident for incident in state.incidents if incident.trial == trial]
    return next((incident.folder for incident in (*own, *state.incidents)), None)


# What a summary says of a gateway: the pattern in the errors, who answered, and error pages as text.


_CAUSES: dict[type, str] = {RateLimit: "rate", DeadPool: "pool"}


def add_gateway(summary: Summary, state: RunState) -> None:
    explained = explain_errors(state)
    failure = summary.failure
    if explained and failure:
        told = _told_by(explained, failure, state)
        explained = explained if told else None
        failure = told or failure
    if explained:
        summary.pattern = explained.pattern
        summary.answered_by = who_answered(failure.headers if failure else explained.example.headers)
    elif failure and is_gateways_own(failure.status, failure.message or ""):
        summary.answered_by = who_answered(failure.headers)
    # Only here, at the end: signatures and reproducers must match what the server really sends.
    if failure:
        summary.failure = replace(failure, message=_text(failure.message), probe_message=_text(failure.probe_message))
    summary.outages = [replace(outage, message=_text(outage.message)) for outage in summary.outages]


def _told_by(explained: Explained, failure: Failure, state: RunState) -> Failure | None:
    """The failure as the pattern tells it. None if the pattern would hide something else, such as a crash."""
    if failure.family not in ("error", "drop") or failure.server_exit:
        return None
    example = explained.example
    if not explained.covers(failure.outcome, failure.status):
        # The first error need not be the story: a server that leaves its pool cuts the answers that it was giving.
        # But a ramp's lowest failure is its answer, and a wrong answer matters more than any number of refusals.
        if len(state.trials) > 1 or failure.outcome == "corrupted":
            return None
        failure = _with_request(failure, example, state)
    return replace(failure, depends_on=_CAUSES.get(type(explained.pattern), failure.depends_on))


def _with_request(failure: Failure, record: Record, state: RunState) -> Failure:
    own = (incident.folder for incident in state.incidents if incident.signature == signature(record.error))
    return replace(with_error_of(record, failure), incident=next(own, failure.incident))


def _text(error: str | None) -> str | None:
    return error and page_text(error)


# incident.json, from the requests around a failure.


def describe_incident(
    run: Run, job: Job, scene: Scene, failure: Failure, signatures: Collection[str], concurrency: int | None
) -> Incident:
    origin_s = scene.witnesses[0].seen.start_s
    in_waves = has_waves(witness.seen.request for witness in scene.witnesses)
    requests = []
    for witness in scene.witnesses:
        offset_s = witness.seen.request.at if in_waves else witness.seen.start_s - origin_s
        requests.append(_request(witness, offset_s, trusts_counts=failure.check != "usage"))
    own_prompts = any(holds_user_text(witness.seen.request) for witness in scene.witnesses)
    return Incident(
        loadgen=__version__,
        started=run.started or "",
        failure=IncidentFailure(**asdict(failure), offset_s=round((failure.at_s or origin_s) - origin_s, 4)),
        signatures=sorted(signatures),
        dialect=job.dialect,
        calibration=job.calibration,
        seed=job.seed,
        judging=judging_of(run.given_options, job.check_content),
        concurrency=concurrency,
        holds_user_prompts=own_prompts,
        notice=HOLDS_OWN_PROMPTS if own_prompts else None,
        complete=scene.complete,
        requests=requests,
    )


def _request(witness: Witness, offset_s: float, trusts_counts: bool) -> IncidentRequest:
    request = witness.seen.request
    stored = IncidentRequest(
        body="",  # named when it is written
        offset_s=round(max(0.0, offset_s), 4),
        waits=request.waits,
        api=request.api,
        role=witness.role,
        kind=request.kind,
        stream=bool(request.stream),
        input_tokens=request.input_tokens,
        output_tokens=request.output_tokens,
        forced=request.forced,
        own_text=request.has_own_prompt,
        estimated=request.estimated,
        fits=request.fits,
        read_pause_s=request.read_pause_s,
        hang_up_tokens=request.hang_up_tokens,
        hang_up_s=request.hang_up_s,
    )
    if record := witness.seen.record:
        if trusts_counts and record.input_tokens:
            stored.input_tokens = record.input_tokens
        stored.outcome = record.outcome
        stored.error = record.error
        stored.ttft_ms = record.ttft_ms
        stored.latency_ms = record.latency_ms
    return stored
