"""A profile becomes requests: a pure function of (profile, seed, index)."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from loadgen.errors import UsageError
from loadgen.model import BLOCK, Calibration, FollowUp, Json, Request
from loadgen.text import clip
from loadgen.workload import prompts
from loadgen.workload.profile import Kind, Profile

_SAMPLES = 32


def usable_window(calibration: Calibration) -> int:
    """Where words are not exactly tokens, counts are only near, so keep clear of the edge."""
    return calibration.window if calibration.tokens_per_word == 1 else int(calibration.window * 0.99) - 2


def shape_rng(seed: int, index: int) -> random.Random:
    return random.Random(f"{seed} {index % BLOCK}")


@dataclass(frozen=True)
class Synthetic:
    profile: Profile
    seed: int
    calibration: Calibration

    def requests(self, first: int, part: int = 0, parts: int = 1) -> Iterator[Request]:
        return map(self.request, count(first + part, parts))

    def request(self, index: int) -> Request:
        rng = shape_rng(self.seed, index)
        kinds, window = self.profile.requests, self.calibration.window
        kind = rng.choices(kinds, [kind.weight for kind in kinds])[0]
        drawn = {key: rng.choice(values) for key, values in kind.vary.items()}
        request = self._build(index, kind, kind.input_tokens.draw(rng, window), drawn, rng)
        for turn in range(1, kind.turns.draw(rng, window)):
            words = self._words(kind.input_tokens.draw(rng, window) - self._prefix_tokens(kind))
            text, tokens = prompts.prompt(self.seed, index, words, turn), prompts.tokens_for(words, self.calibration)
            request.follow_ups.append(FollowUp(text, tokens, kind.output_tokens.draw(rng, window)))
        # The first request of a trial runs to its end, so that even a trial of three has an ok one to show.
        if kind.cancel and rng.random() < kind.cancel.share and (index % BLOCK or kind.cancel.share == 1):
            after = kind.cancel.after_tokens.draw(rng, window)
            request.hang_up_tokens = min(after, (request.output_tokens or 1) - 1)
        return request

    def samples(self, first: int) -> list[Request]:
        """For preflight: each kind at its longest, and each varied value once."""
        window, rng = self.calibration.window, random.Random(self.seed)
        plans: list[tuple[Kind, int, Json]] = []
        kinds = [kind for kind in self.profile.requests if kind.weight]
        for kind in kinds:
            length = kind.input_tokens
            plans.append((kind, length.longest(window), {key: values[0] for key, values in kind.vary.items()}))
        for kind in kinds:
            for place in range(1, max(map(len, kind.vary.values()), default=0)):
                drawn = {key: values[place % len(values)] for key, values in kind.vary.items()}
                plans.append((kind, kind.input_tokens.bounds(window)[0], drawn))
        return [self._build(first + n, *plan, rng) for n, plan in enumerate(plans[:_SAMPLES])]

    def check_fit(self) -> None:
        window = self.calibration.window
        which = "the context" if self.calibration.window_known else "the assumed context"
        for kind in self.profile.requests:
            low, high = kind.input_tokens.bounds(window)
            needed = low if kind.input_tokens.skewed else high
            if kind.weight and needed >= window and not isinstance(kind.input_tokens.high, float):
                raise UsageError(
                    f"Prompts of {needed:,} tokens ({kind.name}) cannot fit {which} window of {window:,}.",
                    f"Use --input-tokens below {window:,}, or --context-window if the window is larger.",
                )
            if self._prefix_tokens(kind) > low:
                raise UsageError(
                    f"The shared prefix of {kind.name} ({self._prefix_tokens(kind):,} tokens) is longer than "
                    f"its prompts ({low:,}).",
                    "input_tokens includes the prefix: raise it, or shorten the prefix.",
                )

    def _prefix_tokens(self, kind: Kind) -> int:
        return kind.shared_prefix.tokens.bounds(self.calibration.window)[0] if kind.shared_prefix else 0

    def _words(self, tokens: int) -> int:
        return prompts.words_for(min(tokens, usable_window(self.calibration) - 1), self.calibration)

    def _build(self, index: int, kind: Kind, tokens: int, drawn: Json, rng: random.Random) -> Request:
        calibration, window = self.calibration, usable_window(self.calibration)
        if kind.input_tokens.skewed:  # a long tail is cut where an answer still has room
            tokens = min(tokens, window - min(kind.output_tokens.bounds(window)[0], window // 4))
        words, opening = self._words(tokens), ""
        if prefix := kind.shared_prefix:
            which = rng.randrange(prefix.pool)
            length = prefix.tokens.draw(random.Random(f"{self.seed} {which}"), calibration.window)
            shared = round(length / calibration.tokens_per_word)
            if kind.input_tokens.skewed:
                words = max(words, shared + prompts.MIN_WORDS)
            shared = min(shared, words - prompts.MIN_WORDS)
            opening = prompts.filler(shared, self.seed, kind.name, which) + " " if shared else ""
        else:
            shared = 0
        tokens = prompts.tokens_for(words, calibration)
        params = {key: value for key, value in kind.params.items() if key not in drawn}
        return Request(
            index=index,
            kind=kind.name,
            varied=" ".join(f"{k}={clip(json.dumps(v, separators=(',', ':')), 40)}" for k, v in drawn.items()) or None,
            messages=[{"role": "user", "content": opening + prompts.prompt(self.seed, index, words - shared)}],
            params=params | {key: value for key, value in drawn.items() if value is not None},
            input_tokens=tokens,
            output_tokens=max(1, min(kind.output_tokens.draw(rng, calibration.window), window - tokens)),
            forced=True,
        )
