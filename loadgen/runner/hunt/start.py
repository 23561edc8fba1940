"""What a hunt starts from: its options, its workload, and what this run or an earlier one has found."""

import dataclasses
import json
from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from loadgen.model.events import Found
from loadgen.model.format import Json
from loadgen.model.job import Job
from loadgen.model.request import BLOCK, CONTROL, RULER, Request
from loadgen.protocols import bodies
from loadgen.protocols.discovery import objects
from loadgen.protocols.table import RAW, protocol_named
from loadgen.report.words import apis, hunting, notices
from loadgen.runner.hunt.grounds import remains_of
from loadgen.runner.hunt.known import can_try
from loadgen.runner.session import Session
from loadgen.runner.workloads import asked_workload
from loadgen.search.hunt.hunter import Brief
from loadgen.search.hunt.ledger import Bug
from loadgen.search.hunt.symptoms import Shot
from loadgen.server.contact import ServerFailed
from loadgen.server.probe import Solo
from loadgen.settings.options import Settings
from loadgen.text import estimate_tokens
from loadgen.workload.features.bases import own_recipe, recipe_like
from loadgen.workload.features.clients import BURST
from loadgen.workload.features.feature import Scope
from loadgen.workload.features.recipes import SMALLEST_BURST, with_touches
from loadgen.workload.features.table import NAMES
from loadgen.workload.recorded import only_requests
from loadgen.workload.workloads import BodyWorkload, ProfileWorkload, Workload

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
        raise hunting.no_features()
    return features


def workload_of(settings: Settings) -> Workload:
    if settings.api == RAW.name:
        raise apis.raw_cannot_be_hunted()
    workload = asked_workload(settings if settings.given(*_OWN_WORKLOAD) else settings.but(**_PLAIN))
    said = tuple(notice for notice in workload.notices if notice != notices.REPEATS_PROMPT)  # a hunt varies it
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


def _shot_of(solo: Solo, scope: Scope) -> Shot:
    recipe = recipe_like(solo.request, scope)
    if scope.own and solo.request.kind not in (CONTROL, RULER):
        recipe = with_touches(own_recipe(scope, len(scope.own) - 1), recipe.touches)
    return Shot(recipe, solo.heard)


def _of_body(request: Request, fields: Json, job: Job) -> Request:
    protocol = protocol_named(job.dialect.api)
    messages = objects(fields.get(protocol.prompt_field)) if protocol.has_roles else None
    params = {name: value for name, value in bodies.options(fields).items() if name not in _WRITTEN}
    messages = messages or [{"role": "user", "content": bodies.prompt_text(fields)}]
    return replace(request, body=None, messages=messages, params=params, own_text=True)


def brief_of(session: Session, job: Job, scope: Scope, failures: Sequence[ServerFailed]) -> Brief:
    settings = session.settings
    fold = session.recorder.fold
    log = fold.hunt
    assert settings.duration
    findings = [_as_bug(found) for found in log.findings.values()]
    suspects = {
        number: Bug(each.trail, "suspect", number, each.unconfirmed.seen) for number, each in log.unconfirmed.items()
    }
    known = {
        number: Bug(each.trail, "mended" if each.known.status == "mended" else "known", number)
        for number, each in log.known.items()
    }
    untried = [bug for number, bug in known.items() if log.known[number].known.status == "untried"]
    return Brief(
        features=wanted_features(settings),
        widest=settings.max_concurrency,
        end_s=settings.duration,
        hang_s=_hang_s(job, settings.duration),
        first_index=(len(fold.gaps) + 1) * BLOCK,
        bugs=[*findings, *suspects.values(), *known.values()],
        unchecked=[bug for bug in untried if can_try(bug.trail.plan, scope, settings)],
        interrupted=[
            bug for number, bug in suspects.items() if log.unconfirmed[number].unconfirmed.why != "not_repeated"
        ],
        met=frozenset(log.pairs),
        from_preflight=tuple(
            (_shot_of(each.solo, scope), remains_of(each.aftermath)) for each in failures if each.solo
        ),
    )


def _as_bug(found: Found) -> Bug:
    """A signal or a budget may have closed it before its script had run."""
    trail = replace(found.trail, finished=found.trail.finished and found.finding.script)
    return Bug(trail, "finding", found.finding.id, found.finding.seen)


def _hang_s(job: Job, duration_s: float) -> float:
    timeouts = job.timeouts
    given = [getattr(timeouts, name) for name in ("stall", "first_token") if name not in timeouts.defaults]
    return max(given, default=min(timeouts.stall, max(_SHORTEST_HANG_S, _HANG_SHARE * duration_s)))
