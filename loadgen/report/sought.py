"""What a reproducer's scripts look for.

A script puts each problem into a line of text, and the bug is a pattern for that line. The lines begin with
"no answer: " for a connection that failed, "HTTP 500: " for an error, and "wrong answer: " for a flaw.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

from loadgen.masking import QUOTE, REDACTED
from loadgen.model.failure import Failure, Sighting, signature
from loadgen.model.record import SPOILT

_TIMED_OUT = "^no answer: .*timed out"
_CUT_OFF = "^no answer: (?!.*timed out)"
_WRONG = "^wrong answer"
_REDIRECTED = "^HTTP 3"
# JSON and Python escape none of these, and no pattern gives them a meaning.
_FIXED_WORDS = re.compile(r"[A-Za-z0-9][A-Za-z0-9_ ,:;=-]*")
_MOST_PHRASES = 10  # each gap makes a miss slower
_FOREIGN_WORD = re.compile(r"[^\x00-\xff]{2,8}")
_OWN_WORDS = re.compile(r"HTTP (\d+) with no body|the answer ended with finish reason '(.*)'")  # loadgen's


@dataclass(frozen=True)
class Sought:
    families: frozenset[str]  # of crash, hang and drop
    errors: tuple[str, ...]  # a pattern for each, which Python and `grep -E` read alike
    check: str | None  # the one that finds its answer wrong
    spoilt: str | None  # how an answer is plainly broken: unfinished, short, nothing or malformed

    @property
    def flaw(self) -> str | None:
        """What an answer must be read for."""
        return self.check or self.spoilt

    @property
    def compares(self) -> bool:
        """A model may do it by habit, so a request is first sent alone. Some things none does."""
        return self.check not in (None, "crosstalk", "vectors")

    @property
    def only_crash(self) -> bool:
        """Then a request that was cut off is not enough: the server must be gone."""
        return self.families == {"crash"} and not self.errors and not self.flaw

    @property
    def pattern(self) -> str:
        ways = list(self.errors)
        if "hang" in self.families:
            ways.append(_TIMED_OUT)
        if self.families - {"hang"}:
            ways.append(_CUT_OFF)
        if self.flaw:
            ways.append(_WRONG)
        if self.spoilt == "malformed":
            ways.append(_REDIRECTED)
        return "|".join(ways)


def content_check(failure: Failure) -> str | None:
    """An answer that is plainly cut short names a check too, but no check had to read it, so it has no excerpt."""
    if failure.outcome == "corrupted":
        return failure.check or "crosstalk"  # the only one that earlier versions had
    return failure.check if failure.excerpt is not None else None


def sought_in(sightings: Iterable[Sighting]) -> Sought:
    """They are all the same failure, as it showed at different times."""
    families: set[str] = set()
    errors: set[str] = set()
    check = spoilt = None
    for failure, *_ in sightings:
        if failure.family != "error":
            families.add(failure.family)
        elif found := content_check(failure):
            check = found
        elif failure.outcome in SPOILT:
            spoilt = _how_spoilt(failure)
        else:
            errors.add(error_pattern(failure.message or "", failure.status))
            if failure.server_after in ("erroring", "throttled") and failure.probe_message:
                errors.add(error_pattern(failure.probe_message))  # a dead engine words its later errors apart
    return Sought(frozenset(families), tuple(sorted(errors)), check, spoilt)


def _how_spoilt(failure: Failure) -> str:
    if failure.outcome == "truncated":
        return "short" if "forced tokens" in (failure.message or "") else "unfinished"
    return "nothing" if failure.outcome == "empty" else "malformed"


def error_pattern(message: str, status: int | None = None) -> str:
    """The words of an error that stay the same, in their order, with a gap for all that may vary or be escaped."""
    if own := _OWN_WORDS.fullmatch(message):
        return f"^HTTP {own[1]}: '*$" if own[1] else f"finish_reason.*{error_pattern(own[2])}"
    masked = signature(re.sub(r"\s{2,}|[^\S ]", "#", message)).replace(REDACTED, "#").replace(QUOTE, "#")
    phrases = [phrase.rstrip(" ,:;=-") for phrase in _FIXED_WORDS.findall(masked)][:_MOST_PHRASES]
    if phrases:
        # Error 7 is not error 700.
        return ".*".join(phrase + r"\b" if re.search(r"\b\d+$", phrase) else phrase for phrase in phrases)
    if foreign := _FOREIGN_WORD.search(masked):  # escaped by the server, by the script, or by both
        return ".*".join(re.findall(r"u\w{4}", json.dumps(foreign[0])))
    return f"^HTTP {status or ''}"
