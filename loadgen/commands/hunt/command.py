"""`loadgen hunt`"""

import dataclasses
import json
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from loadgen.commands.hunt.counts import Counts
from loadgen.commands.hunt.describe import (
    judges_no_rates,
    known_elsewhere,
    lost_at_the_end,
    no_features,
    no_time_for_preflight,
    not_a_hunt,
)
from loadgen.commands.hunt.failures import SpecResult
from loadgen.commands.hunt.known_bugs import Bug
from loadgen.commands.hunt.loop import HuntConfig, Hunter
from loadgen.commands.hunt.view import HuntReport
from loadgen.commands.hunt.writer import FindingWriter
from loadgen.config import options
from loadgen.config.options import Settings
from loadgen.errors import StopReason, UsageError
from loadgen.model.endpoint import Dialect, Job
from loadgen.model.events import Found, KnownRetested
from loadgen.model.format import Json
from loadgen.model.hunt import KnownFinding
from loadgen.model.request import BLOCK, CONTROL, RULER, Request
from loadgen.model.spec import FeatureValue, Plan
from loadgen.protocols import bodies
from loadgen.protocols.discovery import objects
from loadgen.protocols.table import RAW, protocol_named
from loadgen.server.contact import IfBroken, ServerFailed
from loadgen.server.discover import discovery_request
from loadgen.server.preflight import FailedAfterFirstAnswer, Proven, preflight, save_endpoint
from loadgen.server.probe import ProbeResult
from loadgen.session.executor import ServerExecutor, server_check_of
from loadgen.session.session import Command, Experiment, Session
from loadgen.session.start import differs_on_resume, taken_up
from loadgen.session.workloads import (
    REPEATS_PROMPT,
    asked_workload,
    knowing_bodies,
    masked_fields,
    require_keys,
    stored_workload,
)
from loadgen.store.folder import remove_failures_but
from loadgen.store.state import RunState, load_state
from loadgen.text import estimate_tokens
from loadgen.workload.features.clients import APIS, BURST, MODELS
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.fields import GREEDY
from loadgen.workload.features.table import (
    BY_NAME,
    CANARY,
    NAMES,
    SMALLEST_BURST,
    WORKLOAD,
    features_in,
    spec_like,
    user_spec,
    with_feature_values,
)
from loadgen.workload.recorded import only_requests
from loadgen.workload.workloads import BodyWorkload, ProfileWorkload, Workload

# --known: what an earlier hunt found, and whether this one can try it again.


class Known(NamedTuple):
    findings: tuple[KnownRetested, ...] = ()
    dialect: Dialect | None = None  # of the server that had them


def known_for(settings: Settings, resumed: RunState | None) -> Known:
    """A hunt that is resumed has them in its own journal, so the earlier one may be gone by now."""
    if not settings.known:
        return Known()
    if not resumed:
        return _read(Path(settings.known))
    if Path(settings.known) != Path(str(resumed.run.given_options.get("known"))):
        raise differs_on_resume("known")
    return Known()


def _read(path: Path) -> Known:
    """An earlier hunt's findings, with those that it knew itself and did not see mended."""
    state = load_state(path)
    if state.run.command != "hunt":
        raise not_a_hunt(state.folder, state.run.command)
    unmended = (each for each in state.hunt.known.values() if each.known.status != "mended")
    entries = [(each.known.title, each.known.folder, each.stored_finding) for each in unmended]
    for found in state.hunt.findings.values():
        entries.append((found.finding.title, str(state.folder / found.finding.folder), found.stored_finding))
    findings = tuple(
        KnownRetested(
            known=KnownFinding(id=number, title=title, status="untried", folder=folder), stored_finding=stored_finding
        )
        for number, (title, folder, stored_finding) in enumerate(entries, 1)
    )
    return Known(findings, state.run.dialect or None)


def can_try(plan: Plan, scope: Scope, settings: Settings) -> bool:
    """A plan that this server or these options would change passes for that reason, and is not mended by it."""
    if plan.width > settings.max_concurrency:
        return False
    for spec in plan.specs:
        if spec.prompt + spec.answer > scope.window:
            return False
        if not all(_is_offered(feature_value, scope) for feature_value in spec.feature_values):
            return False
    return all(features_in(wave, scope).isdisjoint(settings.skip) for wave in plan.waves)


def _is_offered(feature_value: FeatureValue, scope: Scope) -> bool:
    if feature_value == GREEDY or feature_value.feature == CANARY.name:
        return True
    if feature_value.feature == WORKLOAD.name:
        return bool(scope.user_requests)
    offered = BY_NAME[feature_value.feature].feature_values(scope) if feature_value.feature in BY_NAME else []
    if feature_value.feature in (MODELS.name, APIS.name):  # their values name what the server has
        return feature_value in offered
    return any(other.variant == feature_value.variant for other in offered)


# What a hunt starts from: its options, its workload, and what this run or an earlier one has found.


_OWN_WORKLOAD = ("profile", "body", "data", "input_tokens", "output_tokens")
# Preflight needs a workload. Anything less plain is the survey's to try, which a crash does not end.
_PLAIN = {"input_tokens": 64, "output_tokens": 8}
_OWN_REQUESTS = 200  # of a workload, which are held in memory
# With no timeout given, a silence is a hang after this share of the hunt, but after at least this long.
_HANG_SHARE = 1 / 30
_SHORTEST_HANG_S = 10.0
_WRITTEN = ("model", "stream", "streaming", "stream_options", *bodies.LIMITS)  # by loadgen, for each request


def wanted_features(settings: Settings) -> tuple[str, ...]:
    left_out = {*settings.skip, *([BURST.name] if settings.max_concurrency < SMALLEST_BURST else ())}
    features = tuple(name for name in settings.only or NAMES if name not in left_out)
    if not features:
        raise no_features()
    return features


def workload_of(settings: Settings) -> Workload:
    if settings.api == RAW.name:
        raise raw_cannot_be_hunted()
    workload = asked_workload(settings if settings.given(*_OWN_WORKLOAD) else settings.but(**_PLAIN))
    said = tuple(notice for notice in workload.notices if notice != REPEATS_PROMPT)  # a hunt varies it
    return dataclasses.replace(workload, notices=said)


def scope_of(settings: Settings, job: Job, workload: Workload, failed: Sequence[Request] = ()) -> Scope:
    """`failed` are the requests that failed in preflight. The last is added, so that the hunt can send it again."""
    own: tuple[Request, ...] = ()
    params = settings.param
    if isinstance(workload, BodyWorkload):
        own = tuple(_of_body(request, fields, job) for request, fields in _one_by_one(workload, job))
        # The body has these by now. In every request, they would overrule the features' lengths and words.
        params = {name: value for name, value in params.items() if name not in (*_WRITTEN, *bodies.PROMPTS)}
    elif settings.given(*_OWN_WORKLOAD):
        requests = islice(only_requests(workload.source(job.seed, job.endpoint), BLOCK), _OWN_REQUESTS)
        own = tuple(_row(request, job, isinstance(workload, ProfileWorkload)) for request in requests)
        own += tuple(_failed_row(request, job) for request in failed[-1:] if request.kind not in (CONTROL, RULER))
    return Scope(job.endpoint, job.seed, job.endpoint.required | params, own)


def _one_by_one(workload: BodyWorkload, job: Job) -> list[tuple[Request, Json]]:
    """The texts of a batch, joined into one prompt, might not fit the window."""
    name = protocol_named(job.dialect.api).prompt_field
    texts = workload.fields.get(name)
    if not (texts and isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        return [(workload.request, workload.fields)]
    return [
        (replace(workload.request, input_tokens=estimate_tokens(text)), workload.fields | {name: text})
        for text in texts[:_OWN_REQUESTS]
    ]


def _row(request: Request, job: Job, synthetic: bool) -> Request:
    """Of a profile's, only lengths and fields count: turns, prefixes and hang-ups are features."""
    if request.body:
        return _of_body(request, json.loads(request.body), job)
    return replace(request, messages=[] if synthetic else request.messages, follow_ups=[])


def _failed_row(sent: Request, job: Job) -> Request:
    is_written = bool(sent.messages)  # and so its body is only their encoding
    return _row(replace(sent, body=None) if is_written else sent, job, synthetic=not sent.has_own_prompt)


def _shot_of(solo: ProbeResult, scope: Scope) -> SpecResult:
    spec = spec_like(solo.request, scope)
    if scope.user_requests and solo.request.kind not in (CONTROL, RULER):
        spec = with_feature_values(user_spec(scope, len(scope.user_requests) - 1), spec.feature_values)
    return SpecResult(spec, *solo.result)


def _of_body(request: Request, fields: Json, job: Job) -> Request:
    protocol = protocol_named(job.dialect.api)
    messages = objects(fields.get(protocol.prompt_field)) if protocol.has_roles else None
    params = {name: value for name, value in bodies.options(fields).items() if name not in _WRITTEN}
    messages = messages or [{"role": "user", "content": bodies.prompt_text(fields)}]
    return replace(request, body=None, messages=messages, params=params, own_text=True)


def brief_of(session: Session, job: Job, scope: Scope, failures: Sequence[ServerFailed]) -> HuntConfig:
    settings = session.settings
    state = session.recorder.state
    log = state.hunt
    assert settings.duration
    findings = [_as_bug(found) for found in log.findings.values()]
    suspects = {
        number: Bug(each.stored_finding, "suspect", number, each.unconfirmed.seen)
        for number, each in log.unconfirmed.items()
    }
    known = {
        number: Bug(each.stored_finding, "mended" if each.known.status == "mended" else "known", number)
        for number, each in log.known.items()
    }
    untried = [bug for number, bug in known.items() if log.known[number].known.status == "untried"]
    return HuntConfig(
        features=wanted_features(settings),
        max_concurrency=settings.max_concurrency,
        end_s=settings.duration,
        hang_s=_hang_s(job, settings.duration),
        first_index=(len(state.gaps) + 1) * BLOCK,
        bugs=[*findings, *suspects.values(), *known.values()],
        to_retest=[bug for bug in untried if can_try(bug.stored_finding.plan, scope, settings)],
        interrupted=[
            bug for number, bug in suspects.items() if log.unconfirmed[number].unconfirmed.why != "not_repeated"
        ],
        met=frozenset(log.pairs),
        from_preflight=tuple(
            (_shot_of(each.solo, scope), server_check_of(each.aftermath)) for each in failures if each.solo
        ),
    )


def _as_bug(found: Found) -> Bug:
    """A signal or a budget may have closed it before its script had run."""
    stored_finding = replace(found.stored_finding, finished=found.stored_finding.finished and found.finding.script)
    return Bug(stored_finding, "finding", found.finding.id, found.finding.seen)


def _hang_s(job: Job, duration_s: float) -> float:
    timeouts = job.timeouts
    given = [getattr(timeouts, name) for name in ("stall", "first_token") if name not in timeouts.defaults]
    return max(given, default=min(timeouts.stall, max(_SHORTEST_HANG_S, _HANG_SHARE * duration_s)))


# A hunt, from preflight to the end of its time.


_PREFLIGHT_TRIES = 3  # a failure may have come by chance, and a whole preflight makes the lengths exact
_PREFLIGHT_S = 30.0  # it gets this long however little is left, so that a hunt that was killed near its end can close


async def hunt(workload: Workload, known: Known, session: Session) -> StopReason:
    recorder = session.recorder
    duration_s = session.settings.duration
    assert duration_s
    for each in known.findings:
        recorder.log(each)
    _remove_strays(recorder.state)
    proven, failures = await _prove_in_time(session, workload, duration_s)
    job = replace(proven.job, check_content=session.job.check_content)
    before = known.dialect
    if known.findings and before and (before.api, before.model) != (job.dialect.api, job.dialect.model):
        recorder.warn(known_elsewhere(before))
    session.loaded.set()
    failed = [failure.solo.request for failure in failures if failure.solo]
    scope = scope_of(session.settings, job, proven.workload, failed)
    brief = brief_of(session, job, scope, failures)
    counts = Counts(recorder, duration_s)
    executor = ServerExecutor(session, job, on_result=counts.add)
    try:
        with anyio.move_on_after(duration_s - recorder.now()):
            await Hunter(executor, scope, FindingWriter(session, executor, scope, brief, counts), brief).hunt()
    finally:
        counts.flush()
    supervisor = session.supervisor
    if supervisor.state in ("down", "hung") and not supervisor.control.can_restart:
        raise lost_at_the_end()
    return StopReason.COMPLETED


async def _prove_in_time(session: Session, workload: Workload, duration_s: float) -> tuple[Proven, list[ServerFailed]]:
    """Silence here is no finding: a server may be loading its model."""
    with anyio.move_on_after(max(_PREFLIGHT_S, duration_s - session.recorder.now())):
        return await _prove(session, workload)
    raise no_time_for_preflight()


async def _prove(session: Session, workload: Workload) -> tuple[Proven, list[ServerFailed]]:
    """Also return the failures that preflight met. They are for the hunt to look into, if it can go on."""
    contact = session.contact(IfBroken.RECOVER if session.recorder.state.hunt.has_begun else IfBroken.FAIL)
    # Canaries ask for logprobs, so they wait until the survey has shown that this does no harm.
    job = replace(session.job, check_content=False)
    failures: list[ServerFailed] = []
    while True:
        try:
            return await preflight(contact, job, workload), failures
        except ServerFailed as failure:
            failures.append(failure)
            answers = failure.aftermath.state == "recovered"
            if answers and len(failures) < _PREFLIGHT_TRIES:
                continue
            if not (isinstance(failure, FailedAfterFirstAnswer) and (answers or session.supervisor.may_restart)):
                raise
            save_endpoint(contact, *failure.so_far)
            return failure.so_far, failures


def _remove_strays(state: RunState) -> None:
    """A kill can come between a folder and its line in the journal."""
    listed = [found.finding.folder for found in state.hunt.findings.values()]
    listed += [suspected.unconfirmed.folder for suspected in state.hunt.unconfirmed.values()]
    remove_failures_but(state.folder, listed)


# `loadgen hunt`


_USUAL_DURATION_S = 3600.0
_OF_A_WHOLE_LOAD = ("max_error_rate", "slo")


def _prepare(settings: Settings) -> Experiment:
    if unfit := settings.given(*_OF_A_WHOLE_LOAD):
        raise judges_no_rates(unfit[0])
    state = None
    if settings.resume:
        settings, state = taken_up(HUNT.name, settings)
    settings = settings.but(
        duration=settings.duration or _USUAL_DURATION_S,
        max_concurrency=settings.max_concurrency if settings.given("max_concurrency") else options.HUNT_CONCURRENCY,
    )
    wanted_features(settings)
    has_workload = state and state.run.workload
    workload = stored_workload(settings, state.run, state.folder) if state and has_workload else workload_of(settings)
    if state and masked_fields(workload):
        workload = require_keys(workload_of(settings))
    discovery_request(settings, workload)  # refuses what cannot agree, before anything is made
    return Experiment(knowing_bodies(settings, workload), partial(hunt, workload, known_for(settings, state)))


HUNT = Command(
    name="hunt",
    help="Look for load bugs untold, for an hour by default, and write a reproducer for each.",
    options=(
        options.TargetOptions,
        options.HuntOptions,
        options.HuntWorkloadOptions,
        options.RequestOptions,
        options.ResumeOptions,
        options.BudgetOptions,
        options.HuntJudgingOptions,
        options.ServerOptions,
        options.OutputOptions,
    ),
    prepare=_prepare,
    command_report=HuntReport(),
    checks_content=True,
)


def raw_cannot_be_hunted() -> UsageError:
    return UsageError("A hunt varies requests, and cannot know a raw one's fields.", "Use ramp or soak for it.")
