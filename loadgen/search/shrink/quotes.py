"""An error that quotes its prompt is the same error when it quotes filler. So each loses its quotes first."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec.structs import replace

from loadgen.model.failure import QUOTE, Sighting, signature
from loadgen.model.request import Request
from loadgen.model.result import TrialResult
from loadgen.protocols.bodies import prompt_in

_SHORTEST_QUOTE = 16  # characters. An error may share fewer with a prompt by chance.
_MOST_PROMPTS = 64  # a crash may quote any that was in flight, and each takes milliseconds
_ENDS_READ = 4000  # characters at each end of a prompt. No more of an error is kept.
_MARK = "\0"
_MARKED = re.compile(rf"\W*{_MARK}\W*")  # with the quotation marks and dots round it, which vary with the text


class Quotes:
    """What a server might quote of some requests."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self._stretches: set[str] = set()
        for request in islice(requests, _MOST_PROMPTS):
            for text in _spellings(prompt_in(request.body)):
                self._stretches.update(_stretches(text[:_ENDS_READ]), _stretches(text[-_ENDS_READ:]))

    def taken_from(self, sighting: Sighting) -> Sighting:
        failure = sighting.failure
        if failure.check:  # then the words are loadgen's own
            return sighting
        message = failure.message and self.unquoted(failure.message)
        server_said = failure.server_said and self.unquoted(failure.server_said)
        return sighting._replace(failure=replace(failure, message=message, server_said=server_said))

    def unquoted(self, message: str) -> str:
        """If all of it is in a prompt, the prompt is about that error."""
        if not self._stretches:
            return message
        characters = list(message)
        for start, stretch in enumerate(_stretches(message)):
            if stretch in self._stretches:
                characters[start : start + _SHORTEST_QUOTE] = _MARK * _SHORTEST_QUOTE
        own_parts = _MARKED.split("".join(characters))
        return f" {QUOTE} ".join(own_parts) if any(own_parts) else message


def quotes_in(result: TrialResult, wanted: Sighting) -> Quotes:
    """Of the requests that failed, if the error that is sought quotes any."""
    said = (wanted.failure.message or "") + (wanted.failure.server_said or "")
    failed = (request for request, _ in result.errors)
    return Quotes(failed if QUOTE in said else ())


def without_quotes(result: TrialResult, wanted: Sighting) -> Sighting | None:
    """What a trial showed, fit to be held against `wanted`."""
    if not result.sighting:
        return None
    quotes = quotes_in(result, wanted)
    errors = {record.said for _, record in result.errors}
    known = result.sighting.other_signatures
    unquoted = {signature(quotes.unquoted(error)) for error in errors if signature(error) in known}
    return quotes.taken_from(result.sighting)._replace(other_signatures=known | unquoted)


def _spellings(prompt: str) -> set[str]:
    """As it is, and as JSON and Python escape it."""
    escaped = json.dumps(prompt), json.dumps(prompt, ensure_ascii=False), repr(prompt)
    as_bytes = repr(prompt.encode(errors="replace")).removeprefix("b")
    return {prompt, *(text[1:-1] for text in (*escaped, as_bytes))}


def _stretches(text: str) -> Iterator[str]:
    return (text[start : start + _SHORTEST_QUOTE] for start in range(len(text) - _SHORTEST_QUOTE + 1))
