"""An error that quotes its prompt is the same error when it quotes filler. So each loses its quotes first."""

from collections.abc import Callable, Iterable
from itertools import islice

from msgspec.structs import replace

from loadgen.error_text import QUOTE, Quotes
from loadgen.model.executor import TrialResult
from loadgen.model.failure import Occurrence
from loadgen.model.request import Request
from loadgen.model.signature import request_signature
from loadgen.protocols.bodies import prompt_in

_MOST_PROMPTS = 64  # a crash may quote any that was in flight, and each takes milliseconds


def quotes_of(requests: Iterable[Request]) -> Quotes:
    return Quotes([prompt_in(request.body) for request in islice(requests, _MOST_PROMPTS)])


def unquoted(sighting: Occurrence, mask: Callable[[str], str]) -> Occurrence:
    failure = sighting.failure
    if failure.check:  # then the words are loadgen's own
        return sighting
    message = failure.message and mask(failure.message)
    server_said = failure.server_said and mask(failure.server_said)
    return sighting._replace(failure=replace(failure, message=message, server_said=server_said))


def quotes_in(result: TrialResult, wanted: Occurrence) -> Quotes:
    """Of the requests that failed, if the error that is sought quotes any."""
    said = (wanted.failure.message or "") + (wanted.failure.server_said or "")
    failed = (request for request, _ in result.errors)
    return quotes_of(failed if QUOTE in said else ())


def without_quotes(result: TrialResult, wanted: Occurrence) -> Occurrence | None:
    """What a trial showed, fit to be held against `wanted`."""
    if not result.sighting:
        return None
    quotes = quotes_in(result, wanted)
    known = result.sighting.others
    errors = {(record.outcome, record.said, record.check) for _, record in result.errors}
    masked = {
        request_signature(outcome, quotes.masked_error(error), check)
        for outcome, error, check in errors
        if request_signature(outcome, error, check) in known
    }
    return unquoted(result.sighting, quotes.masked_error)._replace(others=known | masked)
