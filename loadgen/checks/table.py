"""Every check, and what becomes of an answer that one finds wrong."""

from typing import NamedTuple

from loadgen.checks import crosstalk, degenerate, invalid_json
from loadgen.checks.check import Answered, Check

# The first that finds something decides, so those that fail an answer come first.
CHECKS = (
    Check("crosstalk", crosstalk.find, outcome="corrupted"),
    Check("invalid_json", invalid_json.find),
    Check("degenerate", degenerate.find),
)


class Flaw(NamedTuple):
    check: Check
    evidence: str


def find_flaw(answered: Answered, complete: bool) -> Flaw | None:
    """An answer that was cut short is already a failure, so it needs no warning."""
    for check in CHECKS:
        if (complete or check.outcome) and (evidence := check.find(answered)) is not None:
            return Flaw(check, evidence)
    return None
