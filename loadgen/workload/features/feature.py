"""What a feature is, and what it works on."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from random import Random
from typing import Any, NamedTuple

from loadgen.model.answers import Canary
from loadgen.model.endpoint import Endpoint
from loadgen.model.format import Json
from loadgen.model.request import Request
from loadgen.model.spec import FeatureValue, RequestSpec
from loadgen.protocols.protocol import Protocol
from loadgen.protocols.table import protocol_named
from loadgen.workload import prompts
from loadgen.workload.lengths import usable_window

_SMALL_WORDS = 8  # a marker, and fewer than any cache holds in a block
_OVERLAP_S = 0.03  # an answer takes at least this long, so that a burst's requests are in flight together
_FEWEST_ANSWERED = 16  # tokens. In fewer, a check sees little.
_MOST_FOR_OVERLAP = 128
_LONG_PARTS = 16  # a prompt is long from this part of the window on, within these bounds
_LONG_PROMPTS = (128, 1024)
_LONG_ANSWER_TIMES = 4  # the usual length


@dataclass(frozen=True, eq=False)
class Scope:
    """What one hunt builds its requests from."""

    endpoint: Endpoint
    seed: int
    fixed: Json = field(default_factory=dict)  # fields of every request
    user_requests: tuple[Request, ...] = ()  # the user's workload, which features are laid over
    canaries: list[Canary] = field(default_factory=list)  # learned after the survey

    @cached_property
    def protocol(self) -> Protocol:
        return protocol_named(self.endpoint.dialect.api)

    @property
    def generates(self) -> bool:
        return self.protocol.answers_with == "text"

    def takes(self, field: str) -> bool:
        return self.protocol.takes(field, self.endpoint.dialect)

    @cached_property
    def window(self) -> int:
        return usable_window(self.endpoint.calibration)

    @cached_property
    def small(self) -> RequestSpec:
        """The plainest request."""
        calibration = self.endpoint.calibration
        overlapping = min(_MOST_FOR_OVERLAP, math.ceil(_OVERLAP_S / (calibration.idle_tpot_s or _OVERLAP_S)))
        answer = min(max(_FEWEST_ANSWERED, overlapping), self.window // (2 * _LONG_ANSWER_TIMES))
        answer = max(answer, self.endpoint.dialect.least_limit) if self.generates else 1
        return RequestSpec(prompt=prompts.tokens_for(_SMALL_WORDS, calibration), answer=answer)

    @cached_property
    def long_prompt(self) -> int:
        least, most = _LONG_PROMPTS
        return min(self.small.prompt + max(least, min(most, self.window // _LONG_PARTS)), self.window // 2)

    @cached_property
    def long_answer(self) -> int:
        return _LONG_ANSWER_TIMES * self.small.answer


@dataclass
class RequestDraft:
    """A request that has no words yet. Features change it."""

    scope: Scope
    protocol: Protocol
    prompt: int
    answer: int
    at: float
    params: Json
    stream: bool
    plain: bool
    brief: bool
    exact: bool = False  # a feature has chosen the prompt's very length
    extra: int = 0  # the most tokens that tools, images and turns may add
    forced: bool = False
    shared: int | None = None  # which of the common openings it has
    identical: bool = False
    turns: int = 1
    inputs: int = 1  # for embeddings, each of the prompt's length
    postscript: str = ""
    image_side: int = 0
    hang_up_tokens: int | None = None
    hang_up_s: float | None = None
    read_pause_s: float | None = None
    own: Request | None = None
    own_fields: bool = False
    canary: bool = False
    adapter: str | None = None

    @property
    def tokens(self) -> int:
        return self.prompt + self.extra + self.answer


Option = tuple[str, Any]  # a way, and one value for it


def _none(scope: Scope) -> Iterable[Option]:
    return ()


def _leave(draft: RequestDraft, variant: str, value: Any) -> None:
    pass


def _keep(spec: RequestSpec, rng: Random, scope: Scope) -> RequestSpec:
    return spec


class Feature(NamedTuple):
    name: str
    variants: Callable[[Scope], Iterable[Option]] = _none  # none where the API has no place for it
    apply: Callable[[RequestDraft, str, Any], None] = _leave
    resize: Callable[[RequestSpec, Random, Scope], RequestSpec] = _keep  # draws the lengths that it needs
    shows_in: Callable[[RequestSpec, Scope], bool] | None = None  # for one that is no touch, only a length
    combines: bool = False  # a request may have several of its ways
    leaves_state_after: int = 0  # so many requests with it leave something behind in the server, which adds up
    brings: str = ""  # a feature that comes with it
    requires: str = ""  # one that it is nothing without
    clashes: tuple[str, ...] = ()  # those that one request cannot have beside it
    ends_answer: bool = False  # it may end an answer before its limit, even one whose length is forced
    needs_answer: bool = False  # it is nothing to a protocol that generates no text
    excuses: tuple[str, ...] = ()  # checks that its answers may rightly fail

    def feature_values(self, scope: Scope) -> list[FeatureValue]:
        variants = self.variants(scope) if self.suits(scope) else ()
        return [FeatureValue(self.name, variant, json.dumps(value)) for variant, value in variants]

    def suits(self, scope: Scope) -> bool:
        return scope.generates or not self.needs_answer


def clash(one: Feature, other: Feature) -> bool:
    return one.name in other.clashes or other.name in one.clashes


def between(rng: Random, low: float, high: float) -> int:
    """Every order of magnitude is as likely as any other."""
    return round(low * math.pow(max(low, high) / low, rng.random()))
