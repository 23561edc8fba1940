"""An error that quotes its prompt is the same error when it quotes filler."""

import json
import re
from itertools import groupby

from msgspec.structs import replace

from loadgen.model.failure import QUOTE, SURELY_KEPT, Sighting
from loadgen.protocols.bodies import prompt_text
from loadgen.search.shrink.case import Suspects

_SHORTEST_QUOTE = 16  # characters. An error may share fewer with a prompt by chance.
_MOST_SEARCHED = 64  # prompts, each of which may be a megabyte
_FEWEST_OWN_WORDS = 2  # with fewer, any error would do


def without_quotes(wanted: Sighting, suspects: Suspects) -> Sighting:
    """A crash may quote any request that was in flight."""
    quotable = [request for request in (suspects.failed, *suspects.in_flight) if request][:_MOST_SEARCHED]
    spellings = [spelling for request in quotable for spelling in _spellings(request.body)]
    failure = wanted.failure
    message = _unquoted(failure.message, spellings)
    server_said = _unquoted(failure.server_said, spellings)
    return wanted._replace(failure=replace(failure, message=message, server_said=server_said))


def _spellings(body: bytes | None) -> set[str]:
    """As it is, and as JSON and Python escape it."""
    prompt = prompt_text(json.loads(body or b"{}"))
    return {prompt, json.dumps(prompt), json.dumps(prompt, ensure_ascii=False), repr(prompt)}


def _unquoted(message: str | None, prompts: list[str]) -> str | None:
    if not message:
        return message
    kept = message[:SURELY_KEPT]  # what comes later may be pushed out of the signature by another prompt
    quoted: set[int] = set()
    for start in range(len(kept)):
        stretch = message[start : start + _SHORTEST_QUOTE]
        if len(stretch) == _SHORTEST_QUOTE and any(stretch in prompt for prompt in prompts):
            quoted.update(range(start, start + _SHORTEST_QUOTE))
    runs = groupby(range(len(kept)), key=quoted.__contains__)
    unquoted = "".join(QUOTE if is_quote else "".join(kept[place] for place in run) for is_quote, run in runs)
    own_words = re.findall(r"[^\W\d]{2,}", unquoted.replace(QUOTE, " "))
    return unquoted if quoted and len(own_words) >= _FEWEST_OWN_WORDS else message
