"""comparison.json, and the ways in which a later run can be worse."""

from dataclasses import dataclass

from msgspec import UNSET, Struct, UnsetType

from loadgen.model.format import FORMAT
from loadgen.model.summary import ErrorGroup, Verdict

Pair = list[float | None]  # before, and after


@dataclass(frozen=True)
class NowFails:
    whole_run_passed: bool  # otherwise only that level had


@dataclass(frozen=True)
class LevelFell:
    before: int
    after: int


@dataclass(frozen=True)
class MoreErrors:
    before: float
    after: float


@dataclass(frozen=True)
class LessAvailable:
    before: float
    after: float


@dataclass(frozen=True)
class Slower:
    load: float
    measure: str
    statistic: str | None
    before: float
    after: float
    blurred: bool  # the client's own delay could explain it


@dataclass(frozen=True)
class NewError:
    example: str | None


Regression = NowFails | LevelFell | MoreErrors | LessAvailable | Slower | NewError


class Side(Struct, kw_only=True):
    run_dir: str
    command: str
    verdict: Verdict
    message: str
    first_failing_concurrency: int | None
    highest_passing_concurrency: int | None
    started: str | None
    version: str | None


class ComparedLevel(Struct, kw_only=True):
    load: float | None
    verdicts: list[Verdict]
    regressions: list[str]
    ttft_ms: Pair
    tpot_ms: Pair
    latency_ms: Pair
    output_tokens_per_s: Pair


class Comparison(Struct, kw_only=True):
    format: int = FORMAT
    command: str
    verdict: Verdict
    message: str
    tolerance: float
    before: Side
    after: Side
    regressions: list[str]
    new_errors: list[ErrorGroup]
    levels: list[ComparedLevel]
    warnings: list[str]
    exit_code: int
    report: str | UnsetType = UNSET
