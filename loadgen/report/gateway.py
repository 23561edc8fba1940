"""What a summary says of a gateway: the pattern in the errors, who answered, and error pages as text."""

from msgspec.structs import replace

from loadgen.model.failure import Failure, signature
from loadgen.model.pattern import DeadPool, RateLimit
from loadgen.model.record import Record
from loadgen.model.summary import Summary
from loadgen.protocols.gateways import is_gateways_own, page_text, who_answered
from loadgen.report.failures import with_error_of
from loadgen.store.fold import Fold
from loadgen.verdict.patterns.find import Explained, explain_errors

_CAUSES: dict[type, str] = {RateLimit: "rate", DeadPool: "pool"}


def add_gateway(summary: Summary, fold: Fold) -> None:
    explained = explain_errors(fold)
    failure = summary.failure
    if explained and failure:
        told = _told_by(explained, failure, fold)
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


def _told_by(explained: Explained, failure: Failure, fold: Fold) -> Failure | None:
    """The failure as the pattern tells it. None if the pattern would hide something else, such as a crash."""
    if failure.family not in ("error", "drop") or failure.server_exit:
        return None
    example = explained.example
    if not explained.covers(failure.outcome, failure.status):
        # The first error need not be the story: a server that leaves its pool cuts the answers that it was giving.
        # But a ramp's lowest failure is its answer, and a wrong answer matters more than any number of refusals.
        if len(fold.trials) > 1 or failure.outcome == "corrupted":
            return None
        failure = _with_request(failure, example, fold)
    return replace(failure, depends_on=_CAUSES.get(type(explained.pattern), failure.depends_on))


def _with_request(failure: Failure, record: Record, fold: Fold) -> Failure:
    own = (incident.folder for incident in fold.incidents if incident.signature == signature(record.error))
    return replace(with_error_of(record, failure), incident=next(own, failure.incident))


def _text(error: str | None) -> str | None:
    return error and page_text(error)
