"""What repro.py looks for, in the words that it uses."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from loadgen.model.failure import Failure, Sighting, signature
from loadgen.model.record import SPOILT
from loadgen.text import REDACTED

_ERROR = "error: "
_AFTER_A_SECRET = 40  # characters. A signature is cut at a length, so a secret moves its end.
_WRONG = "wrong answer"


@dataclass(frozen=True)
class Sought:
    expected: list[str]  # kinds of problem, and each error with its signature
    check: str | None  # the one that finds its answer wrong

    @property
    def errors(self) -> list[str]:
        return [each for each in self.expected if each.startswith(_ERROR)]

    @property
    def gapped(self) -> str:
        """A pattern for the errors that echo a secret, which the script sees and must not hold."""
        patterns = []
        for error in self.errors:
            *pieces, last = error.split(REDACTED)
            if pieces:
                patterns.append(".*".join(map(re.escape, [*pieces, last[:_AFTER_A_SECRET]])))
        return "|".join(patterns)

    @property
    def compares(self) -> bool:
        """A model may do it by habit, so each request is first sent alone. None makes up another's marker."""
        return self.check not in (None, "crosstalk")


def content_check(failure: Failure) -> str | None:
    """An answer that is plainly cut short names a check too, but no check had to read it, so it has no excerpt."""
    if failure.outcome == "corrupted":
        return failure.check or "crosstalk"  # the only one that earlier versions had
    return failure.check if failure.excerpt is not None else None


def sought_in(sightings: Iterable[Sighting]) -> Sought:
    """They are all the same failure, as it showed at different times."""
    expected: set[str] = set()
    check = None
    for sighting in sightings:
        failure = sighting.failure
        if failure.family != "error":
            expected.add(failure.family)
        elif found := content_check(failure):
            check = found
            expected.add(_WRONG)
        elif failure.outcome in SPOILT:  # its message is loadgen's, not the server's
            expected.add(failure.outcome)
        else:
            signatures = sighting.signatures if failure.lasting else {signature(failure.message)}
            expected |= {_ERROR + words for words in signatures}
    return Sought(sorted(expected), check)
