"""repro.py, which holds only what its failure needs."""

import textwrap
from http import HTTPStatus
from urllib.parse import urlsplit

from loadgen.model.job import Job
from loadgen.model.record import OVERDUE
from loadgen.model.request import Request
from loadgen.protocols.bodies import choices_wanted
from loadgen.protocols.table import protocol_named
from loadgen.report.repro.access import access_of
from loadgen.report.repro.calls import FACTS, Calls
from loadgen.report.repro.case import Reproducer
from loadgen.report.repro.grpc import grpc_facts
from loadgen.report.repro.judging import judging
from loadgen.report.repro.listing import listing, watched
from loadgen.report.repro.literals import WIDTH
from loadgen.report.repro.outline import Step
from loadgen.report.repro.templates import template

_NEED_THREADS = {"hang_up_s", "hang_up_tokens", "pause_s"}
_BUFFERED_TOKENS = 256  # a socket holds an answer of this length until the script comes to read it
_UNLIMITED_TOKENS = 65_536  # stands in for the limit of a request that has none
_EVENTS_A_TOKEN = 2  # a parser may split one
_SHORT_ERROR = 300  # characters. Even with all of them escaped, it fits the end that a script keeps.
_PATTERN_WIDTH = WIDTH - len('    r""')


def python_script(job: Job, reproducer: Reproducer, calls: Calls, steps: list[Step]) -> str:
    sought = reproducer.sought
    target = job.target
    protocol = protocol_named(job.dialect.api)
    access = access_of(job)
    judged = judging(calls, job.dialect)
    extras = calls.extras - {"watch", *FACTS} | judged.carried
    requests = listing(calls, steps, extras, judged.schema)
    return template("repro_grpc.py.j2" if target.is_grpc else "repro.py.j2").render(
        dialect=job.dialect,
        grpc=grpc_facts(job.dialect, calls),
        requests=requests,
        openings="next(OPENINGS)" in requests,
        in_waves=calls.in_waves,
        reference=bool(calls.reference),
        watched=watched(calls),
        judged=judged,
        route=calls.route,
        extras=extras,
        body='request["body"]' if extras else "request",
        raw_utf8=reproducer.has_raw_utf8,
        pattern=_in_lines(sought.pattern),
        sought=sought,
        flaw=sought.flaw,
        salad=sought.check == "garbage" and "salad" in (reproducer.failure.message or ""),
        finds_error=_is_buried(reproducer),
        attempts=reproducer.attempts,
        strikes=reproducer.strikes,
        lasting=reproducer.failure.lasting,
        witness=reproducer.witness is not None,
        tries_alone=sought.compares and not reproducer.trusts_witness,
        ceiling=reproducer.ceiling,
        crowded=calls.crowded,
        most_events=max(map(_most_events, reproducer.case)),
        threads=calls.crowded and bool(extras & _NEED_THREADS or reproducer.ceiling or _overflows(reproducer)),
        wait_s=round(wait_s(job, reproducer), 1),
        patience_s=round(reproducer.patience_s, 1),
        stall_s=job.timeouts.stall if reproducer.failure.outcome == "stalled" else None,
        total_s=job.timeouts.total if is_overdue(reproducer) else None,
        family=protocol.family,
        content=protocol.answers_with,
        translated=protocol.answers_with == "text" and not protocol.is_usual,
        framing=job.dialect.framing,
        vector_size=job.dialect.vector_size
        if all(call.body.keys() <= {"model", "input"} for call in calls.every)
        else 0,
        event_lines=protocol.event_lines,
        opening_events=protocol.opening_events,
        needs_finish=protocol.gives_finish_reason,
        logprob_fields=protocol.logprob_fields,
        calibration=job.calibration,
        cumulative=job.dialect.cumulative_text,
        tls=target.base.startswith(("https", "grpcs")),
        prefix=bool(urlsplit(target.base).path),
        known_path=access.known_path,
        headers=access.has_secrets,
        own_headers={"content-type": "application/json"} | access.own_headers,
        key_headers=access.key_headers,
        login=target.headers.get("authorization", "").startswith("Basic "),
        insecure=target.insecure,
        proxy=bool(target.proxy),
        query=bool(target.query),
    )


def wait_s(job: Job, reproducer: Reproducer) -> float:
    """How long an answer may take to begin. One that is not streamed begins when it is complete."""
    timeouts = job.timeouts
    if "first_token" in timeouts.defaults and not all(request.stream for request in reproducer.case):
        return timeouts.total
    return min(max(timeouts.first_token, 0 if "hang" in reproducer.sought.families else timeouts.stall), timeouts.total)


def is_overdue(reproducer: Reproducer) -> bool:
    """An answer that kept coming, and ran out of time."""
    failure = reproducer.failure
    return failure.outcome == "timeout" and (failure.message or "").startswith(OVERDUE)


def _is_buried(reproducer: Reproducer) -> bool:
    """Whether the end of an answer may not be enough to know the error by: it came in a stream, or it is long."""
    failure = reproducer.failure
    is_plain = (failure.status or 0) >= HTTPStatus.BAD_REQUEST and len(failure.message or "") <= _SHORT_ERROR
    return bool(reproducer.sought.errors) and not is_plain


def _most_events(request: Request) -> int:
    """Past this many, the events of an answer are no sign of life."""
    return _EVENTS_A_TOKEN * (request.output_tokens or _UNLIMITED_TOKENS) * choices_wanted(request.body)


def _overflows(reproducer: Reproducer) -> bool:
    """Whether an answer that waited for its turn to be read would hold the server up."""
    crowded = (request for wave in reproducer.waves for request in wave[1:])
    return any(request.stream and not 0 < request.answer_tokens <= _BUFFERED_TOKENS for request in crowded)


def _in_lines(pattern: str) -> list[str]:
    """It holds no quote. A raw string cannot end in a backslash, so lines break at spaces alone."""
    return textwrap.wrap(pattern, _PATTERN_WIDTH, drop_whitespace=False, break_long_words=False) or [""]
