"""A failure, and the requests that show it."""

import json
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from loadgen.config.options import as_flag
from loadgen.error_text import QUOTE, REDACTED, signature
from loadgen.model.failure import Failure, Occurrence
from loadgen.model.record import SPOILT
from loadgen.model.request import Request, waves_of
from loadgen.model.run import Run
from loadgen.report.commandline import Variable, flags, script_line
from loadgen.verdict.server_log import fatal_line

# What a reproducer's scripts look for.
#
# A script puts each problem into a line of text, and the bug is a pattern for that line. The lines begin with
# "no answer: " for a connection that failed, "HTTP 500: " for an error, and "wrong answer: " for a flaw.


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


def sought_in(sightings: Iterable[Occurrence]) -> Sought:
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


# A failure, and the requests that show it.


_FEWEST_ATTEMPTS = 3
_ROUGHNESS = 2  # a script's timing is rougher than loadgen's, so it gets this many times the attempts


@dataclass(frozen=True)
class Reproducer:
    case: tuple[Request, ...]
    failure: Failure
    sought: Sought
    finding: str
    repeats: int  # attempts that it may take to show
    log: list[str]
    probe: Request
    patience_s: float  # for the probe's answer
    trial_s: float = 0.0  # how long the case took to fail
    witness: int | None = None  # for a wrong answer, the place of a request that went wrong and is fine alone
    irrelevant: tuple[str, ...] = ()  # what was tried and found not to matter
    title: str | None = None
    trusts_witness: bool = False  # the script does not try it alone first, since even that hides the failure
    own_words: bool = False  # the script makes up no openings, since a token more or less may decide

    @property
    def strikes(self) -> int:
        """How often it must show. A wrong answer that may have been sampled could be bad luck."""
        return 2 if self.sought.compares and self.witness is None else 1

    @property
    def attempts(self) -> int:
        """The script's."""
        return max(_FEWEST_ATTEMPTS, _ROUGHNESS * self.repeats) * self.strikes

    @property
    def has_raw_utf8(self) -> bool:
        """Then a script must not escape it: the server's bug may be in reading those bytes."""
        return not all((request.body or b"").isascii() for request in self.case)

    @property
    def waves(self) -> list[list[Request]]:
        """Requests that are held to one at a time are each a wave of their own."""
        if all(request.ceiling == 1 and not request.at for request in self.case):
            return [[request] for request in self.case]
        return waves_of(self.case)

    @property
    def ceiling(self) -> int | None:
        """The most in flight, where that holds some of a wave back."""
        ceiling = self.case[0].ceiling
        return ceiling if ceiling and ceiling < max(map(len, self.waves)) else None


# The lines of a server's log that belong to a failure.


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


# The line that runs repro.py. The script takes no flags, so the way to the server is in its environment.


def script_command(script: str, run: Run) -> str:
    words = [f"SSL_CERT_FILE={path}" for path in _values(run, "cacert")]
    headers = _values(run, "header")
    if headers and not any(isinstance(header, Variable) for header in headers):  # `script_line` asks for hidden ones
        words.append("LOADGEN_HEADERS=" + "'\n'".join(headers))
    words += [f"LOADGEN_PROXY={proxy}" for proxy in _values(run, "proxy")]
    if run.settings.get("insecure"):
        words.append("LOADGEN_INSECURE=1")
    return " ".join([*words, script_line(script, run)])


def _values(run: Run, option: str) -> list[str]:
    """Quoted for the shell."""
    values = [value for flag, value in pairwise(flags(run, [option])) if flag == as_flag(option)]
    return [value if isinstance(value, Variable) else shlex.quote(value) for value in values]
