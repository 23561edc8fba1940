"""What shrinking showed about a failure, as data. `report/words/finding.py` puts it into words."""

from dataclasses import dataclass
from typing import Literal

Limit = Literal["requests", "tokens"]
Timing = Literal["burst", "sequence", "recorded"]
Alone = Literal["pass", "other"]  # other: one of them fails alone, in a different way


@dataclass(frozen=True)
class Threshold:
    least: int
    passes: int | None  # the longest that was seen to pass


@dataclass(frozen=True)
class Traits:
    """What one request could not do without."""

    prompt: Threshold | None = None
    answer: Threshold | None = None
    options: tuple[tuple[str, str], ...] = ()  # each name, and its value as JSON
    own_messages: int | None = None  # set where filler would not do
    hang_up_tokens: int | None = None


@dataclass(frozen=True)
class Finding:
    requests: tuple[Traits, ...]
    prompt_tokens: int
    all_tokens: int
    timing: Timing
    limit: Limit | None
    alone: Alone | None
    minimal: bool  # the search came to its end
    attempts: int
    reproduced: int
