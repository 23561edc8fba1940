"""A data file as a source of requests: which rows are sent, in what order, and when."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice

from msgspec import Struct
from msgspec.structs import replace

from loadgen.model.endpoint import Calibration
from loadgen.model.format import Json
from loadgen.model.request import BLOCK, Request, Skipped
from loadgen.workload.data.builder import RequestBuilder
from loadgen.workload.data.file import DataFile
from loadgen.workload.data.row import Row
from loadgen.workload.lengths import Length

_SAMPLED_ROWS = 200  # enough to meet a long prompt, and quick to read
_SAMPLE_OUTPUT = 16  # preflight tests whether the prompt is taken, so a short answer will do


class _Step(Struct, frozen=True):
    """A row, as it comes up."""

    row: Row | Skipped
    lap: int  # how often the file has started again
    gap: float = 0.0  # seconds since the row before, as the trace has it


class _Gaps:
    """The pauses between the rows of one lap."""

    def __init__(self) -> None:
        self._latest: float | None = None

    def before(self, row: Row) -> float:
        """A row that is out of order follows at once, and does not set the time back for the others."""
        if row.time is None:
            return row.delay or 0.0
        if self._latest is None:
            self._latest = row.time
        gap = max(0.0, row.time - self._latest)
        self._latest = max(self._latest, row.time)
        return gap


@dataclass(frozen=True)
class DataSource:
    file: DataFile
    seed: int
    calibration: Calibration
    output_tokens: Length | None = None
    params: Json = field(default_factory=dict)
    models: tuple[str, ...] = ()  # a row keeps its own model only if it is one of these
    skip_too_long: bool = False
    once: bool = False  # otherwise the file starts again when it ends
    speed: float = 1.0
    max_gap: float = math.inf

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request | Skipped]:
        """A request's position counts the rows that can be sent, so every worker numbers them alike."""
        builder = self._builder()
        block, start = divmod(first, BLOCK)
        position = 0
        at = 0.0
        for step in self._steps(builder):
            started = position >= start
            if isinstance(step.row, Skipped):
                if started and step.lap == 0 and part == 0:  # so that it is counted once
                    yield step.row
                continue
            if position > start:
                at += min(step.gap / self.speed, self.max_gap)
            if started and (position - start) % parts == part:
                yield builder.request(step.row, block * BLOCK + position, step.lap, at)
            position += 1

    def samples(self, first: int) -> list[Request]:
        """For preflight: the longest of the first rows' lengths. No row is sent, so none is cached early."""
        builder = self._builder()
        rows = [row for row in islice(self._rows(builder), _SAMPLED_ROWS) if isinstance(row, Row)]
        if not rows:
            return []
        longest = max(map(builder.tokens, rows))
        stand_in = replace(
            rows[0], messages=[], blocks=[], turns=[], input_tokens=longest, output_tokens=_SAMPLE_OUTPUT
        )
        request = builder.request(stand_in, first, lap=0, at=0.0)
        request.output_tokens = min(_SAMPLE_OUTPUT, request.output_tokens or _SAMPLE_OUTPUT)
        return [request]

    def _builder(self) -> RequestBuilder:
        return RequestBuilder(self.seed, self.calibration, self.output_tokens, self.params, self.models)

    def _rows(self, builder: RequestBuilder) -> Iterator[Row | Skipped]:
        for row in self.file.rows():
            if self.skip_too_long and isinstance(row, Row) and not builder.fits(row):
                yield Skipped("too_long")
            else:
                yield row

    def _steps(self, builder: RequestBuilder) -> Iterator[_Step]:
        """Lap after lap, unless one has nothing to send."""
        for lap in count():
            gaps = _Gaps()
            any_to_send = False
            for row in self._rows(builder):
                if isinstance(row, Skipped):
                    yield _Step(row, lap)
                else:
                    any_to_send = True
                    yield _Step(row, lap, gaps.before(row))
            if self.once or not any_to_send:
                return
