"""Lengths, and the edges at which servers count wrongly."""

import math
from collections.abc import Iterator
from random import Random

from msgspec.structs import replace

from loadgen.model.spec import RequestSpec
from loadgen.workload.features.feature import Feature, Option, RequestDraft, Scope, between
from loadgen.workload.lengths import longest_prompt

# Lengths, and the edges at which servers count wrongly.


BLOCKS = (16, 32, 64, 128, 256)  # tokens in a page of a cache, in the engines in use
_SIDES = {"under": -1, "exact": 0, "over": 1}
CLEAR_OF_EDGE = 0.97  # of the window: the longest that a request is by chance


def _length(rng: Random, low: int, high: int) -> int:
    """Half by order of magnitude, which finds a low limit, and half evenly, which finds a high one."""
    return between(rng, low, high) if rng.getrandbits(1) else rng.randint(low, max(low, high))


def _room(scope: Scope, taken: int) -> int:
    return int(CLEAR_OF_EDGE * scope.window) - taken


def _long_prompt(spec: RequestSpec, rng: Random, scope: Scope) -> RequestSpec:
    return replace(spec, prompt=_length(rng, scope.long_prompt, _room(scope, spec.answer)))


def _long_answer(spec: RequestSpec, rng: Random, scope: Scope) -> RequestSpec:
    """A server plans by the limit, so one that is high and not used tests it too, and takes no time."""
    answer = _length(rng, scope.long_answer, _room(scope, spec.prompt))
    return replace(spec, answer=answer, brief=bool(rng.getrandbits(1)))


def _nearly_full(spec: RequestSpec, rng: Random, scope: Scope) -> RequestSpec:
    """So that the prompt is still long when only the edge is taken away."""
    return replace(spec, prompt=max(scope.small.prompt, _room(scope, spec.answer)))


def _window_gaps(scope: Scope) -> Iterator[Option]:
    if scope.endpoint.calibration.window_known:
        yield from (("gap", 0), ("gap", 1))


def _longest(draft: RequestDraft) -> int:
    """A profile's own tools may stand beside the text."""
    return min(draft.scope.window - draft.answer, longest_prompt(draft.scope.endpoint.calibration)) - draft.extra


def _fill_window(draft: RequestDraft, variant: str, gap: int) -> None:
    draft.prompt = _longest(draft) - gap
    draft.exact = True


def _block_edges(scope: Scope) -> list[Option]:
    return [(side, block) for side in _SIDES for block in BLOCKS if 2 * block < scope.window]


def _round_to_block(draft: RequestDraft, side: str, block: int) -> None:
    room = _longest(draft)
    blocks = min(math.ceil((draft.prompt + 1) / block), (room - 1) // block)
    if blocks:
        draft.prompt = blocks * block + _SIDES[side]
        draft.exact = True


def _one_token(draft: RequestDraft, variant: str, value: None) -> None:
    draft.answer = 1


def _force(draft: RequestDraft, variant: str, value: None) -> None:
    draft.forced = True
    draft.brief = False


_UNCOUNTED = ("tools", "images", "non-ascii", "multi-turn")  # with these, a prompt's length is only an estimate

LONG_PROMPT = Feature("long-prompt", resize=_long_prompt, shows_in=lambda spec, scope: spec.prompt >= scope.long_prompt)
LONG_ANSWER = Feature(
    "long-answer",
    resize=_long_answer,
    shows_in=lambda spec, scope: scope.generates and spec.answer >= scope.long_answer,
    needs_answer=True,
)
WINDOW_EDGE = Feature("window-edge", _window_gaps, _fill_window, _nearly_full, clashes=("block-edge", *_UNCOUNTED))
BLOCK_EDGE = Feature("block-edge", _block_edges, _round_to_block, clashes=_UNCOUNTED)
ONE_TOKEN = Feature(
    "one-token",
    lambda scope: [] if scope.endpoint.dialect.least_limit else [("one-token", None)],
    _one_token,
    clashes=("long-answer", "cancel"),
    needs_answer=True,
    excuses=("empty", "garbage/marks", "garbage/loop"),  # it may be a space, half a character, or a row of dashes
)
FORCED_LENGTH = Feature(
    "forced-length",
    lambda scope: [("forced-length", None)] if scope.endpoint.dialect.force_field else [],
    _force,
)


# Prompts that a cache has seen, in part or whole.


_SHORTEST_SHARED = 80  # tokens: a few blocks of a small size
_TURNS = (2, 3, 6, 10)
TURN_WORDS = 6  # in each message after the first
_TURN_TOKENS = 40  # at most, for an answer and the next question with their role markers


def _fill_blocks(spec: RequestSpec, rng: Random, scope: Scope) -> RequestSpec:
    prompt = between(rng, scope.small.prompt + _SHORTEST_SHARED, scope.long_prompt - 1)
    return replace(spec, prompt=max(spec.prompt, prompt))


def _share(draft: RequestDraft, variant: str, opening: int) -> None:
    draft.shared = opening


def _repeat(draft: RequestDraft, variant: str, value: None) -> None:
    draft.identical = True


def _converse(draft: RequestDraft, variant: str, turns: int) -> None:
    draft.turns = turns
    draft.extra += _TURN_TOKENS * (turns - 1)


SHARED_PREFIX = Feature(
    "shared-prefix", lambda scope: [("shared-prefix", 0)], _share, _fill_blocks, leaves_state_after=2
)
SAME_PROMPT = Feature("same-prompt", lambda scope: [("same-prompt", None)], _repeat, requires=SHARED_PREFIX.name)
MULTI_TURN = Feature(
    "multi-turn",
    lambda scope: [("turns", turns) for turns in _TURNS if 2 * _TURN_TOKENS * turns < scope.window],
    _converse,
    brings=SHARED_PREFIX.name,
    needs_answer=True,
)
