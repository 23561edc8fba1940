"""Takes quoted prompts out of errors, so that errors can be compared while the prompts change.

An error that quotes the user's prompt is the same error when it quotes filler. What counts as a quote is decided by
`Quotes`. A quote that is too short for that stays part of the error, so its prompt stays in the case.
"""

from collections.abc import Callable, Iterable
from itertools import islice

from msgspec.structs import replace

from loadgen.error_text import QUOTE, Quotes
from loadgen.model.executor import TrialResult
from loadgen.model.failure import Occurrence
from loadgen.model.request import Request
from loadgen.model.signature import request_signature
from loadgen.protocols.bodies import prompt_in

_MOST_PROMPTS = 64  # a crash may quote any that was in flight, but each prompt takes milliseconds to search for


def quotes_of(requests: Iterable[Request]) -> Quotes:
    return Quotes([prompt_in(request.body) for request in islice(requests, _MOST_PROMPTS)])


def unquoted(sighting: Occurrence, mask: Callable[[str], str]) -> Occurrence:
    failure = sighting.failure
    if failure.check:  # a check's message is written by loadgen, not by the server
        return sighting
    message = failure.message and mask(failure.message)
    server_said = failure.server_said and mask(failure.server_said)
    return sighting._replace(failure=replace(failure, message=message, server_said=server_said))


def quotes_in(result: TrialResult, wanted: Occurrence) -> Quotes:
    """Return the prompts of the requests that failed, or none if the wanted error quotes no prompt."""
    said = (wanted.failure.message or "") + (wanted.failure.server_said or "")
    failed = (request for request, _ in result.errors)
    return quotes_of(failed if QUOTE in said else ())


def without_quotes(result: TrialResult, wanted: Occurrence) -> Occurrence | None:
    """Return the trial's failure with its quotes masked, ready to be compared with `wanted`."""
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
