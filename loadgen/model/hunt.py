"""What a hunt's summary says."""

from typing import Literal

from msgspec import Struct, field

from loadgen.model.signature import FailureSignature
from loadgen.model.spec import AvoidRule, Plan

Status = Literal["shows", "mended", "untried"]


class HuntFailure(Struct, kw_only=True):
    """A failure that a hunt has met."""

    id: int
    title: str
    outcome: str
    check: str | None
    message: str | None
    features: list[str]
    requests: int
    folder: str  # within the run. It is an incident.
    lasting: bool  # the server stayed broken
    seen: int = 1  # episodes in which it showed
    found_s: float


class Unconfirmed(HuntFailure, kw_only=True):
    why: str  # not_repeated, no_restart or no_time

    @property
    def fails(self) -> bool:
        """One stray error fails no hunt. A server that was lost does, and so does an error that keeps coming."""
        return self.lasting or self.seen > 1

    @property
    def is_open(self) -> bool:
        """True if the hunt could not finish checking it. The hunt then cannot pass."""
        return self.why != "not_repeated"


class HuntFinding(HuntFailure, kw_only=True):
    attempts: int
    reproduced: int
    needs: str  # reads on from "The failure"
    minimal: bool  # shrinking came to its end
    script: bool  # repro.py has been seen to reproduce it


class KnownFinding(Struct, kw_only=True):
    """One of the hunt that --known names."""

    id: int  # its place in this list
    title: str
    status: Status
    folder: str  # in the run that found it


class Coverage(Struct, kw_only=True):
    features: list[str]  # those that the server takes
    unsupported: list[str]
    pairs_tried: int
    pairs_total: int
    why_unsupported: dict[str, str]
    skipped: list[str]  # by --only or --skip
    avoided: list[str] = field(name="steered")  # left out, wholly or in some combinations, because of a finding
    untried_pairs: list[tuple[str, str]]
    episodes: int


_FEWEST_REPEATS = 8  # a failure that shows one time in three is then missed once in 25


class StoredFinding(Struct, kw_only=True, frozen=True):
    """All that a later hunt needs to know a finding again, to try it, and to steer round it."""

    symptom: FailureSignature
    aliases: tuple[FailureSignature, ...] = ()  # others under which it has shown
    plan: Plan
    avoid_rules: tuple[AvoidRule, ...] = field(default=(), name="hazards")
    tries: int = 1  # of the plan, that it may take to show
    minimal: bool = False  # shrinking came to its end
    finished: bool = False  # nothing more is to be done with it

    @property
    def repeats(self) -> int:
        """How often to send the plan before it is taken to pass. Restarts are too dear to count every race well."""
        may_be_a_race = self.symptom.lasting and self.plan.width > 1 and self.plan.times == 1
        return max(self.tries, _FEWEST_REPEATS) if may_be_a_race else self.tries
