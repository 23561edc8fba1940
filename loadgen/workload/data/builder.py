"""One row becomes a request that fits the window."""

import math
from dataclasses import dataclass

from msgspec import Struct

from loadgen.model.endpoint import Calibration
from loadgen.model.format import Json
from loadgen.model.request import BLOCK, NextTurn, Request
from loadgen.protocols import bodies
from loadgen.protocols.messages import content_text, flatten
from loadgen.text import estimate_tokens
from loadgen.workload import prompts
from loadgen.workload.data.row import Row
from loadgen.workload.lengths import Length, answer_room, longest_prompt, usable_window
from loadgen.workload.prompts import sized_prompt
from loadgen.workload.synthetic import shape_rng

DEFAULT_OUTPUT = 128  # for a prompt with no length: unbounded, it could run to the end of the window
_USEFUL_ANSWER = 16  # tokens: enough to time a stream by
_PROSE = 1.25  # real text has up to this many tokens for each word or mark
_MESSAGE_OVERHEAD = 5  # role markers around each message after the first
_BLOCK_TOKENS = 512  # what one of Mooncake's ids stands for
_TURN_STRIDE = BLOCK // 1000  # a later turn borrows an index far from those of the rows around it


class _Prompt(Struct, frozen=True):
    messages: list[Json]
    tokens: int
    room: int  # the part of the window that is set aside for it
    clipped: bool


@dataclass(frozen=True)
class RequestBuilder:
    seed: int
    calibration: Calibration
    output_tokens: Length | None  # replaces every row's
    params: Json  # laid over every row's
    models: tuple[str, ...]  # a row keeps its own model only if it is one of these

    def request(self, row: Row, index: int, lap: int, at: float) -> Request:
        """`lap` counts the times that the file has started again."""
        stated = self._stated_output(row, index)
        wanted = stated
        if stated is None and not row.is_body:
            wanted = DEFAULT_OUTPUT
        prompt = self._prompt(row, index, lap, wanted)
        output = wanted
        if wanted:
            output = min(wanted, usable_window(self.calibration) - prompt.room)
        answer_clipped = stated is not None and output != stated
        return Request(
            index=index,
            kind="data",
            messages=prompt.messages,
            params=self._params(row, output),
            stream=row.stream,
            input_tokens=prompt.tokens,
            output_tokens=output,
            forced=stated is not None and not row.is_body,  # a body's limit is only a limit
            own_text=bool(row.messages),
            own_fields=bool(row.params),
            clipped=prompt.clipped or answer_clipped,
            follow_ups=self._follow_ups(row, index, lap),
            at=at,
        )

    def tokens(self, row: Row) -> int:
        """The likely length of its prompt."""
        if row.messages:
            return self._text_tokens(row.messages)
        return row.input_tokens

    def fits(self, row: Row) -> bool:
        most = self._at_most(row, self.tokens(row))
        answer = row.output_tokens or 1
        return most + answer <= usable_window(self.calibration) and most <= longest_prompt(self.calibration)

    def _text_tokens(self, messages: list[Json]) -> int:
        words = estimate_tokens(flatten(messages))
        return prompts.tokens_for(words, self.calibration)

    def _at_most(self, row: Row, tokens: int) -> int:
        """The user's text is only estimated, and a prompt that overflows would look like the server's failure."""
        if not row.messages:
            return tokens
        overhead = self.calibration.overhead
        text = round((tokens - overhead) * _PROSE)
        markers = _MESSAGE_OVERHEAD * (len(row.messages) - 1)
        return overhead + text + markers

    def _stated_output(self, row: Row, index: int) -> int | None:
        if self.output_tokens is None:
            return row.output_tokens
        return self.output_tokens.draw(shape_rng(self.seed, index), self.calibration.window)

    def _room(self, most: int, wanted: int | None) -> int:
        """The prompt is kept whole if any useful answer fits after it. Otherwise it makes room for one."""
        window = usable_window(self.calibration)
        least_answer = min(wanted or 1, _USEFUL_ANSWER)
        if most + least_answer <= window:
            return most
        return window - answer_room(wanted or _USEFUL_ANSWER, window)

    def _prompt(self, row: Row, index: int, lap: int, wanted: int | None) -> _Prompt:
        tokens = self.tokens(row)
        most = self._at_most(row, tokens)
        room = min(self._room(most, wanted), longest_prompt(self.calibration))
        clipped = room < most
        messages = row.messages
        if not messages:
            words = prompts.words_for(room, self.calibration)
            text, tokens = sized_prompt(self._synthetic_text(row, index, lap, words), room, self.calibration)
            messages = [{"role": "user", "content": text}]
        elif clipped:
            overhead = self.calibration.overhead
            share = (room - overhead) / (most - overhead)
            messages = [_shortened(message, share) for message in messages]
            tokens = self._text_tokens(messages)
        return _Prompt(messages, tokens, room, clipped)

    def _synthetic_text(self, row: Row, index: int, lap: int, words: int) -> str:
        if row.blocks:
            return self._text_of_blocks(row, lap, words)
        return prompts.prompt(self.seed, index, words)

    def _text_of_blocks(self, row: Row, lap: int, words: int) -> str:
        """Mooncake: equal ids give equal text. Each lap has its own, or the second would be all cache hits."""
        block_words = max(1, round(_block_tokens(row) / self.calibration.tokens_per_word))
        parts = []
        left = words
        for block in row.blocks:
            if left <= 0:
                break
            parts.append(prompts.filler(min(block_words, left), self.seed, lap, block))
            left -= block_words
        if left > 0:
            parts.append(prompts.filler(left, self.seed, lap, row.blocks, row.time))
        return " ".join(parts)

    def _params(self, row: Row, output: int | None) -> Json:
        if not row.params:
            return dict(self.params)
        params = dict(row.params)
        if "model" in params and params["model"] not in self.models:
            del params["model"]
        if output:
            for name in bodies.MINIMUMS:  # a server refuses a minimum above the limit
                if type(params.get(name)) is int:
                    params[name] = min(params[name], output)
        return params | self.params

    def _follow_ups(self, row: Row, index: int, lap: int) -> list[NextTurn]:
        follow_ups = []
        for number, turn in enumerate(row.turns, 1):
            alone = self.request(turn, index + number * _TURN_STRIDE, lap, at=0.0)
            follow_up = NextTurn(
                text=flatten(alone.messages),
                input_tokens=alone.input_tokens,
                output_tokens=alone.output_tokens or DEFAULT_OUTPUT,
                delay_s=turn.delay or 0,
            )
            follow_ups.append(follow_up)
        return follow_ups


def _block_tokens(row: Row) -> int:
    """A trace does not state its block size. Too many ids for Mooncake's mean a smaller power of two."""
    if len(row.blocks) <= math.ceil(row.input_tokens / _BLOCK_TOKENS):
        return _BLOCK_TOKENS
    average = row.input_tokens / len(row.blocks)
    exponent = max(0, math.ceil(math.log2(average)))
    return 1 << exponent


def _shortened(message: Json, share: float) -> Json:
    """The message with `share` of its text, from its start."""
    text = content_text(message.get("content"))
    if not text:
        return message
    kept = max(1, int(len(text) * share))
    return message | {"content": text[:kept]}
