"""What a run's errors have in common, where that names their cause. Tagged by `kind`."""

from typing import Literal

from msgspec import Struct

Clock = Literal["silence", "total"]  # from the last token (or from the send, before any), or always from the send


class _Pattern(Struct, kw_only=True, frozen=True, tag_field="kind"):
    pass


class FixedTimeout(_Pattern, kw_only=True, frozen=True, tag="fixed_timeout"):
    seconds: float
    clock: Clock


class RateLimit(_Pattern, kw_only=True, frozen=True, tag="rate_limit"):
    requests_per_s: float | None  # None where it let no load through to measure it by


class DeadPool(_Pattern, kw_only=True, frozen=True, tag="partly_dead_pool"):
    onset_s: float
    length_s: float
    share: float  # of the requests in that time
    recovered: bool


Pattern = FixedTimeout | RateLimit | DeadPool
