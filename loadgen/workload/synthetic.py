"""A profile becomes requests: a pure function of (profile, seed, index).

A run stores only its seed, so the order of the random draws is part of the stored format.
"""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from loadgen.errors import TooLong, Unfit
from loadgen.model.endpoint import Calibration
from loadgen.model.format import Json
from loadgen.model.request import BLOCK, FollowUp, Request
from loadgen.text import clip
from loadgen.workload import prompts
from loadgen.workload.exact import Sized, sized
from loadgen.workload.profile import Cancel, Kind, Profile
from loadgen.workload.window import answer_room, answer_that_fits, longest_prompt, usable_window

_MAX_SAMPLES = 32  # preflight sends them one at a time, before any load
_LABEL_WIDTH = 40  # a varied value can be a whole schema, and its label goes into every record
_compact_json = json.JSONEncoder(separators=(",", ":")).encode


def shape_rng(seed: int, index: int) -> random.Random:
    """Follows the position alone, so that a level which is tried again gets the same mix."""
    return random.Random(f"{seed} {index % BLOCK}")


class _Shape(NamedTuple):
    """What is chosen before a request is written."""

    kind: Kind
    input_tokens: int
    varied: Json  # one value for each key of the kind's `vary`


@dataclass(frozen=True)
class Synthetic:
    profile: Profile
    seed: int
    calibration: Calibration

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request]:
        return map(self.request, count(first + part, parts))

    def request(self, index: int) -> Request:
        rng = shape_rng(self.seed, index)
        window = self.calibration.window
        kinds = self.profile.requests
        [kind] = rng.choices(kinds, [kind.weight for kind in kinds])
        varied = {key: rng.choice(values) for key, values in kind.vary.items()}
        input_tokens = kind.input_tokens.draw(rng, window)
        request = self._build(index, _Shape(kind, input_tokens, varied), rng)
        turns = kind.turns.draw(rng, window)
        for turn in range(1, turns):
            request.follow_ups.append(self._follow_up(index, turn, kind, rng))
        if kind.cancel:
            request.hang_up_tokens = self._hang_up_tokens(request, kind.cancel, rng)
        return request

    def samples(self, first: int) -> list[Request]:
        """For preflight: each kind at its longest, and each varied value once."""
        rng = random.Random(self.seed)
        shapes = self._sample_shapes()[:_MAX_SAMPLES]
        return [self._build(index, shape, rng) for index, shape in enumerate(shapes, first)]

    def check_fit(self) -> None:
        for kind in self.profile.requests:
            self._check_prompts_fit(kind)
            self._check_prefix_fits(kind)

    def _sample_shapes(self) -> list[_Shape]:
        window = self.calibration.window
        kinds = [kind for kind in self.profile.requests if kind.weight]
        shapes = [_Shape(kind, kind.input_tokens.longest(window), _varied_at(kind, 0)) for kind in kinds]
        for kind in kinds:
            most_values = max(map(len, kind.vary.values()), default=0)
            for place in range(1, most_values):
                shapes.append(_Shape(kind, kind.input_tokens.low_tokens(window), _varied_at(kind, place)))
        return shapes

    def _check_prompts_fit(self, kind: Kind) -> None:
        is_share = isinstance(kind.input_tokens.high, float)
        if is_share or not kind.weight:
            return
        window = self.calibration.window
        low, needed = kind.input_tokens.bounds(window)
        if kind.input_tokens.skewed:  # its tail is cut to fit, so only the median has to
            needed = low
        most = self.calibration.max_prompt
        if most and most < needed < window:
            raise TooLong(
                f"Prompts of {needed:,} tokens ({kind.name}) are above this server's limit of {most:,} for a prompt.",
                f"Use --input-tokens up to {most:,}.",
            )
        if needed < window:
            return
        which = "the context" if self.calibration.window_known else "the assumed context"
        raise TooLong(
            f"Prompts of {needed:,} tokens ({kind.name}) cannot fit {which} window of {window:,}.",
            f"Use --input-tokens below {window:,}, or --context-window if the window is larger.",
        )

    def _check_prefix_fits(self, kind: Kind) -> None:
        prefix = self._prefix_tokens(kind)
        prompt = kind.input_tokens.low_tokens(self.calibration.window)
        if prefix > prompt:
            raise Unfit(
                f"The shared prefix of {kind.name} ({prefix:,} tokens) is longer than its prompts ({prompt:,}).",
                "input_tokens includes the prefix: raise it, or shorten the prefix.",
            )

    def _build(self, index: int, shape: _Shape, rng: random.Random) -> Request:
        kind = shape.kind
        window = usable_window(self.calibration)
        tokens = shape.input_tokens
        if kind.input_tokens.skewed:  # a long tail is cut where an answer still has room
            tokens = min(tokens, window - answer_room(kind.output_tokens.low_tokens(window), window))
        prompt = self._prompt(index, kind, min(tokens, longest_prompt(self.calibration)), rng)
        wanted = kind.output_tokens.draw(rng, self.calibration.window)
        return Request(
            index=index,
            kind=kind.name,
            varied=_label(shape.varied),
            messages=[{"role": "user", "content": prompt.text}],
            params=_params(kind, shape.varied),
            input_tokens=prompt.tokens,
            output_tokens=answer_that_fits(wanted, prompt.tokens, window),
            forced=True,
        )

    def _prompt(self, index: int, kind: Kind, tokens: int, rng: random.Random) -> Sized:
        """After any shared prefix there are always a few words of the request's own, which make it unique."""
        words = prompts.words_for(tokens, self.calibration)
        prefix = kind.shared_prefix
        if prefix is None:
            return sized(prompts.prompt(self.seed, index, words), tokens, self.calibration)
        which = rng.randrange(prefix.pool)
        prefix_rng = random.Random(f"{self.seed} {which}")  # a prefix has one length, whoever draws it
        prefix_tokens = prefix.tokens.draw(prefix_rng, self.calibration.window)
        shared = round(prefix_tokens / self.calibration.tokens_per_word)
        if kind.input_tokens.skewed:  # half of its draws are below the length that was checked to fit
            words = max(words, shared + prompts.MIN_WORDS)
        shared = min(shared, words - prompts.MIN_WORDS)
        text = prompts.prompt(self.seed, index, words - shared)
        if shared:
            opening = prompts.filler(shared, self.seed, kind.name, which)
            text = f"{opening} {text}"
        return sized(text, tokens, self.calibration, shared)

    def _follow_up(self, index: int, turn: int, kind: Kind, rng: random.Random) -> FollowUp:
        window = self.calibration.window
        drawn = kind.input_tokens.draw(rng, window)
        own = drawn - self._prefix_tokens(kind)  # only the first turn has the prefix
        tokens = min(own, longest_prompt(self.calibration))
        text = prompts.prompt(self.seed, index, prompts.words_for(tokens, self.calibration), turn)
        prompt = sized(text, tokens, self.calibration)
        return FollowUp(
            text=prompt.text,
            input_tokens=prompt.tokens,
            output_tokens=kind.output_tokens.draw(rng, window),
        )

    def _hang_up_tokens(self, request: Request, cancel: Cancel, rng: random.Random) -> int | None:
        if rng.random() >= cancel.share:
            return None
        # The first request of a trial runs to its end, so that even a trial of three has an ok one to show.
        if request.index % BLOCK == 0 and cancel.share < 1:
            return None
        after = cancel.after_tokens.draw(rng, self.calibration.window)
        last_token = request.output_tokens or 1
        return min(after, last_token - 1)

    def _prefix_tokens(self, kind: Kind) -> int:
        if kind.shared_prefix is None:
            return 0
        return kind.shared_prefix.tokens.low_tokens(self.calibration.window)


def _varied_at(kind: Kind, place: int) -> Json:
    """The value at `place` in each list of `vary`. A short list starts again."""
    return {key: values[place % len(values)] for key, values in kind.vary.items()}


def _params(kind: Kind, varied: Json) -> Json:
    """A varied value replaces a fixed one, and null leaves the field out."""
    params: Json = dict(kind.params)
    for key, value in varied.items():
        params.pop(key, None)
        if value is not None:
            params[key] = value
    return params


def _label(varied: Json) -> str | None:
    if not varied:
        return None
    pairs = [f"{key}={clip(_compact_json(value), _LABEL_WIDTH)}" for key, value in varied.items()]
    return " ".join(pairs)
