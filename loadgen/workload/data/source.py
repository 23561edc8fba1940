"""A data file's rows become requests that fit the window."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice

from loadgen.model import BLOCK, Calibration, FollowUp, Json, Request, Skipped
from loadgen.protocols import bodies
from loadgen.text import estimate_tokens
from loadgen.workload import prompts
from loadgen.workload.data.file import DataFile
from loadgen.workload.data.rows import Row
from loadgen.workload.lengths import Length
from loadgen.workload.synthetic import shape_rng, usable_window

DEFAULT_OUTPUT = 128
_PROSE = 1.25  # real text has up to this many tokens for each word or mark
_BLOCK_TOKENS = 512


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
        block, start = divmod(first, BLOCK)
        position, at = 0, 0.0
        for lap in count():
            before, latest = position, None
            for row in self.file.rows():
                if isinstance(row, Row) and self.skip_too_long and not self._fits(row):
                    row = Skipped("too_long")
                if isinstance(row, Skipped):
                    if not lap and not part and position >= start:
                        yield row
                    continue
                gap = row.delay or 0.0
                if row.time is not None:
                    gap = 0.0 if latest is None else max(0.0, row.time - latest)
                    latest = row.time if latest is None else max(latest, row.time)
                at += min(gap / self.speed, self.max_gap) if position > start else 0.0
                if position >= start and (position - start) % parts == part:
                    yield self._request(row, block * BLOCK + position, lap, at)
                position += 1
            if self.once or position == before:
                return

    def samples(self, first: int) -> list[Request]:
        """For preflight: the longest of the first rows' lengths. No row is sent, so none is cached early."""
        rows = [row for row in islice(self.file.rows(), 200) if isinstance(row, Row)]
        if not (rows := [row for row in rows if not self.skip_too_long or self._fits(row)]):
            return []
        longest = max(rows, key=self._tokens)
        stand_in = Row(input_tokens=self._tokens(longest), output_tokens=16, params=rows[0].params)
        request = self._request(stand_in, first, 0, 0.0)
        request.output_tokens = min(16, request.output_tokens or 16)
        return [request]

    def _tokens(self, row: Row) -> int:
        if not row.messages:
            return row.input_tokens
        return prompts.tokens_for(estimate_tokens(bodies.flatten(row.messages)), self.calibration)

    def _most(self, row: Row) -> int:
        tokens, overhead = self._tokens(row), self.calibration.overhead
        if not row.messages:
            return tokens
        return overhead + round((tokens - overhead) * _PROSE) + 5 * (len(row.messages) - 1)

    def _fits(self, row: Row) -> bool:
        return self._most(row) + (row.output_tokens or 1) <= usable_window(self.calibration)

    def _request(self, row: Row, index: int, lap: int, at: float) -> Request:
        window, most = usable_window(self.calibration), self._most(row)
        wanted = row.output_tokens
        if self.output_tokens:
            wanted = self.output_tokens.draw(shape_rng(self.seed, index), self.calibration.window)
        stated = wanted is not None
        if wanted is None and row.params is None:
            wanted = DEFAULT_OUTPUT
        # The prompt is kept whole if any useful answer fits after it. Otherwise it makes room for one.
        room = most if most + min(wanted or 1, 16) <= window else window - min(wanted or 16, window // 4)
        output = wanted and min(wanted, window - room)
        if row.messages:
            overhead = self.calibration.overhead
            messages = _shortened(row.messages, (room - overhead) / (most - overhead)) if room < most else row.messages
            tokens = self._tokens(Row(messages))
        else:
            words = prompts.words_for(room, self.calibration)
            text = self._blocks(row, words, lap) if row.blocks else prompts.prompt(self.seed, index, words)
            messages, tokens = [{"role": "user", "content": text}], prompts.tokens_for(words, self.calibration)
        params = {k: v for k, v in (row.params or {}).items() if k != "model" or v in self.models}
        if output:
            params |= {name: min(params[name], output) for name in bodies.MINIMUMS if type(params.get(name)) is int}
        later = [self._request(turn, index + n * BLOCK // 1000, lap, at) for n, turn in enumerate(row.turns, 1)]
        return Request(
            index=index,
            kind="data",
            messages=messages,
            params=params | self.params,
            stream=row.stream,
            input_tokens=tokens,
            output_tokens=output,
            forced=stated and row.params is None,
            own_text=bool(row.messages),
            clipped=room < most or (stated and output != wanted),
            follow_ups=[
                FollowUp(bodies.flatten(r.messages), r.input_tokens, r.output_tokens or DEFAULT_OUTPUT, t.delay or 0)
                for r, t in zip(later, row.turns, strict=True)
            ],
            at=at,
        )

    def _blocks(self, row: Row, words: int, lap: int) -> str:
        """Mooncake: equal ids give equal text."""
        size = _BLOCK_TOKENS
        if len(row.blocks) > math.ceil(row.input_tokens / size):  # a trace with smaller blocks
            size = 1 << max(0, math.ceil(math.log2(row.input_tokens / len(row.blocks))))
        each = max(1, round(size / self.calibration.tokens_per_word))
        parts = [
            prompts.filler(min(each, words - place * each), self.seed, lap, block)
            for place, block in enumerate(row.blocks[: math.ceil(words / each)])
        ]
        if (rest := words - each * len(row.blocks)) > 0:
            parts.append(prompts.filler(rest, self.seed, lap, row.blocks, row.time))
        return " ".join(parts)


def _shortened(messages: list[Json], share: float) -> list[Json]:
    """Each message keeps the same share of its text, from its start."""
    return [
        message | {"content": text[: max(1, int(len(text) * share))]}
        if (text := bodies.content_text(message.get("content")))
        else message
        for message in messages
    ]
