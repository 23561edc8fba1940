"""Tell the user's mistakes from the server's failures. No waiting would mend these."""

import re

import httpx

from loadgen.model.job import Job
from loadgen.model.record import Record
from loadgen.model.request import Request
from loadgen.protocols.discovery import Discovery
from loadgen.protocols.encode import route
from loadgen.protocols.faults import is_internal, is_loading, is_too_long, is_unreadable
from loadgen.report.words import refusals
from loadgen.server.probe import Solo
from loadgen.text import one_line

_READ = 400  # characters of a refusal. Further on, it may quote the prompt.
_NO_MODEL = re.compile(
    r"unknown model|model.{0,200}(not exist|not found|is required)|invalid model|no such model", re.I
)
_MISSING_INPUT = re.compile("missing required input|expected .* inputs")
_PORT_IN_USE = re.compile(r"(address|port|socket).{0,60}in use|EADDRINUSE|couldn't bind", re.I)
_LACKS = re.compile(
    r"(not|n't|only) (be )?(support|enabled|allowed)|unsupported|requires? --|not a (multi-?modal|vision)"
    r"|missing data required|at most \d+ image|only user(, system)? and assistant roles",
    re.I,
)
_OF_IMAGES = re.compile(r"image|multi-?modal|\bvision|mmproj", re.I)
_OF_TOOLS = re.compile(r"\btools?(\b|_)|function.call|\broles?\b", re.I)
_HAS_IMAGES = re.compile(rb'"image(s|_url)?"')  # as any of the protocols spells it
_NO_ROUTE = (404, 405, 501, *range(300, 400))
_TOO_LARGE = 413


def check_address(error: httpx.HTTPError, base: str) -> None:
    said = str(error)
    if "CERTIFICATE_VERIFY_FAILED" in said:
        raise refusals.untrusted(base, said)
    if re.search("WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE", said):
        raise refusals.not_https(base)
    if isinstance(error, httpx.DecodingError):
        raise refusals.not_http(base)


def check_start(log: list[str]) -> None:
    """Of a server that exited at once. It may need more ports than the one that loadgen knows."""
    for line in log:
        if _PORT_IN_USE.search(line):
            raise refusals.could_not_listen(line)


def check_credentials(record: Record) -> None:
    """A 403 with an excuse is a quota, which says nothing against the key."""
    if record.status == 401 or (record.status == 403 and not record.excuse):
        raise refusals.credentials(record.said)


def check_refusal(record: Record, job: Job, found: Discovery) -> None:
    """Of a minimal request."""
    said = one_line(record.said, _READ)
    if record.outcome == "rejected":
        if _names_no_model(said, record.status, job.dialect.model, found.models):
            raise refusals.unknown_model(said, found.models)
        if _MISSING_INPUT.search(said):
            raise refusals.missing_inputs(said)
    if record.status in _NO_ROUTE or (record.outcome == "malformed" and not found.recognised):
        raise refusals.no_api(job.target.base + route(job.dialect, record.stream), record.status, said)


def check_sample(solo: Solo) -> None:
    """Of a request of the workload, refused twice by a server that stays well."""
    record = solo.record
    said = one_line(record.said, _READ)
    if is_internal(said):
        return
    too_long = is_too_long(said) or record.status == _TOO_LARGE
    if record.outcome in ("rejected", "server_error") and not record.output_tokens and not too_long:
        _check_takes(solo.request, said)
    # Some servers answer 500 to what they cannot read or fit.
    misreported = record.outcome == "server_error" and not record.output_tokens and (too_long or is_unreadable(said))
    if record.outcome == "rejected" or misreported:
        raise refusals.refused_when_idle(solo.request, record.said, too_long)


def _check_takes(request: Request, said: str) -> None:
    """It must say that it lacks them. An error that only mentions them may be a crash in their code."""
    if not _LACKS.search(said):
        return
    body = request.body or b""
    if _OF_IMAGES.search(said) and _HAS_IMAGES.search(body):
        raise refusals.takes_no_images(request.kind, said)
    if _OF_TOOLS.search(said) and b'"tools"' in body:
        raise refusals.takes_no_tools(request.kind, said)


def _names_no_model(said: str, status: int | None, model: str | None, models: tuple[str, ...]) -> bool:
    unlisted = bool(models) and model not in models and status == 404
    return (unlisted or bool(_NO_MODEL.search(said))) and not is_loading(said)
