"""What shrinking showed about a failure, as data. `report/words/finding.py` puts it into words."""

from dataclasses import dataclass
from typing import Literal

Limit = Literal["requests", "tokens"]
Timing = Literal["burst", "sequence", "waves", "recorded"]
Instead = Literal["pass", "other"]  # what a smaller case did: it passed, or failed in a different way


@dataclass(frozen=True)
class Below:
    """The longest that was seen not to show the failure."""

    tokens: int
    instead: Instead


@dataclass(frozen=True)
class Threshold:
    least: int
    below: Below | None


@dataclass(frozen=True)
class Traits:
    """What one request could not do without."""

    prompt: Threshold | None = None
    answer: Threshold | None = None
    options: tuple[tuple[str, str], ...] = ()  # each name, and its value as JSON
    own_messages: int | None = None  # set where filler would not do
    hang_up_tokens: int | None = None
    hangs_up_on_time: bool = False  # at a set moment, whatever has come by then
    canary: bool = False


@dataclass(frozen=True)
class Finding:
    requests: tuple[Traits, ...]
    prompt_tokens: int
    all_tokens: int
    timing: Timing
    limit: Limit | None
    under_limit: Instead | None  # what a case just under the limit did
    alone: Instead | None
    minimal: bool  # the search came to its end
    attempts: int
    reproduced: int
    only_worn: bool = False  # it came and went, and never showed on a fresh server
