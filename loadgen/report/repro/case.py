"""A failure, and the requests that show it."""

from dataclasses import dataclass

from loadgen.model.failure import Failure
from loadgen.model.request import Request
from loadgen.model.waves import waves_of
from loadgen.report.sought import Sought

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
