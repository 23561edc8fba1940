"""The lines of a server's log that belong to a failure."""

import re
from typing import NamedTuple

from loadgen.model.failure import Failure
from loadgen.report.sought import error_pattern
from loadgen.verdict.last_words import fatal_line

_BEFORE = 8  # lines
_AFTER = 30  # a stack trace's worth
_STARTED = re.compile(r"(listening|running|serving|simulator) (on|at)\b|startup complete|started \w*service at", re.I)


class Excerpt(NamedTuple):
    lines: list[str]
    has_error: bool


def lines_since(earlier: list[str], later: list[str]) -> list[str]:
    """Of two tails of one log, what the later one adds. All of it, where they do not meet."""
    for shared in range(min(len(earlier), len(later)), 0, -1):
        if earlier[-shared:] == later[:shared]:
            return later[shared:]
    return later


def at_the_failure(log: list[str], failure: Failure) -> Excerpt:
    """Round the first line that holds the failure's words, or else the first error since the server started."""
    started = max((place + 1 for place, line in enumerate(log) if _STARTED.search(line)), default=0)
    lines = log[started:] or ([] if failure.server_after != "down" else log)
    own = re.compile(error_pattern(failure.message)) if failure.message and failure.family == "error" else None
    named = [place for place, line in enumerate(lines) if line == failure.server_said or (own and own.search(line))]
    errors = [place for place, line in enumerate(lines) if fatal_line([line])]
    if not named and not errors:
        return Excerpt(lines[-_BEFORE:], has_error=False)
    anchor = (named or errors)[0]
    first = min(place for place in (anchor, *errors) if place >= anchor - _AFTER)  # a trace ends with its message
    return Excerpt(lines[max(0, first - _BEFORE) : max(first + _AFTER, anchor + _BEFORE)], has_error=True)
