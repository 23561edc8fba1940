"""incident.json, from the requests around a failure."""

from collections.abc import Collection

from msgspec.structs import asdict

from loadgen.model.failure import Failure
from loadgen.model.incident import Incident, IncidentFailure, IncidentRequest, Witness
from loadgen.model.job import Job
from loadgen.model.run import Run
from loadgen.model.waves import has_waves
from loadgen.protocols.bodies import holds_user_text
from loadgen.report.words import notices
from loadgen.settings.stored import judging_of
from loadgen.store.flight import Scene
from loadgen.version import __version__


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
        notice=notices.HOLDS_OWN_PROMPTS if own_prompts else None,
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
