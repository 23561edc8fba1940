"""Finds the line of a server's log that says why it died."""

import re
from collections.abc import Iterator

_LINES_READ = 40  # further back, an error is more likely an earlier one that it survived
_FATAL = re.compile(r"assert|error|fatal|panic|abort|segm|exception|out of memory|killed|no such|\bE\d{4}\b", re.I)
# C++ names an uncaught exception's type on one line, and gives its message on the next.
_REASON = re.compile(r"\s*what\(\):\s+(\S.*)")
# How a shell reports its child's signal. The exit already says that.
_SHELL = re.compile(
    r"(^|: (line \d+: )?\s*\d+ )(Aborted|Killed|Segmentation fault|Terminated)( \(core dumped\))?($|  )"
)
_BOX = "\u2500-\u257f"  # Unicode's box-drawing block
_EDGE = re.compile(rf"\s*[{_BOX}+][-─━═].*[{_BOX}+]\s*")  # the top or the bottom, with or without a title
_SIDES = re.compile(rf"^\s*[{_BOX}]+\s*|\s*[{_BOX}]+\s*$")
_ASCII_SIDES = re.compile(r"^\|\s+(.*?)\s*\|$")


def _without_frames(log: list[str]) -> list[str]:
    """Remove the frame that servers built on rich draw round an error. Its title, "Error", says nothing."""
    inside = (line for line in log if not _EDGE.fullmatch(line))
    return [_ASCII_SIDES.sub(r"\1", _SIDES.sub("", line)) for line in inside]


def fatal_lines(log: list[str]) -> Iterator[str]:
    """Yield the lines near the end of the log that look like an error, the last one first."""
    for line in reversed(_without_frames(log[-_LINES_READ:])):
        if reason := _REASON.match(line):
            yield reason[1]
        elif _FATAL.search(line) and not _SHELL.search(line):
            yield line


def fatal_line(log: list[str]) -> str | None:
    return next(fatal_lines(log), None)


def why_it_did_not_start(log: list[str]) -> str:
    """Return why a server did not start. If no line looks like an error, that is the last line."""
    return fatal_line(log) or next(reversed(_without_frames(log)), "")


def lines_since(earlier: list[str], later: list[str]) -> list[str]:
    """Return the lines that a later tail of a log adds to an earlier one. If the two do not overlap, that is all."""
    for shared in range(min(len(earlier), len(later)), 0, -1):
        if earlier[-shared:] == later[:shared]:
            return later[shared:]
    return later
