"""A case is a set of requests that may reproduce a failure, and an editor knows how to change them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import count
from typing import Generic, TypeVar

R = TypeVar("R")  # a request, in whichever form the editor works on

# The requests of one wave overlap. Each wave starts when the one before it has ended.
Case = tuple[tuple[R, ...], ...]
Edit = Callable[[R], R]
# A feature is anything that a request can do without, such as a field or a client disconnect.
Feature = tuple[str, str]


class Editor(ABC, Generic[R]):
    """Reads and changes one form of request, so that the reducer need not know the form.

    No edit may turn a valid request into one that the server rightly refuses.
    """

    precision: float  # lengths are searched to within this factor, since each further halving costs a trial

    @abstractmethod
    def tidy(self, waves: Iterable[Iterable[R]]) -> Case[R]:
        """Return the waves as a case that can be sent. It has no empty wave, and starts at time zero."""

    @abstractmethod
    def key(self, case: Case[R]) -> Hashable:
        """Return a value that is equal for cases that look the same to a server."""

    @abstractmethod
    def kind(self, request: R) -> Hashable:
        """Return a value that is equal for requests that can stand in for each other."""

    @abstractmethod
    def prompt_tokens(self, request: R) -> int: ...

    @abstractmethod
    def answer_tokens(self, request: R) -> int: ...

    @abstractmethod
    def small_prompt(self, request: R) -> int:
        """Return the length below which the prompt is not worth shortening."""

    @abstractmethod
    def small_answer(self, request: R) -> int:
        """Return the length below which the answer might end too soon for the failure to happen."""

    @abstractmethod
    def with_prompt(self, request: R, tokens: int) -> R: ...

    @abstractmethod
    def with_answer(self, request: R, tokens: int) -> R: ...

    @abstractmethod
    def features(self, request: R) -> list[Feature]:
        """Return what the request could do without, in the order in which to try them."""

    @abstractmethod
    def without(self, request: R, features: Collection[Feature]) -> R: ...

    @abstractmethod
    def alternatives(self, request: R) -> list[Edit[R]]:
        """Return edits that replace a feature of the request with something simpler that may have the same effect."""

    @abstractmethod
    def without_delay(self, request: R) -> R:
        """Return the request, sent at the start of its wave."""

    @abstractmethod
    def one_at_a_time(self, case: Case[R]) -> Case[R]:
        """Return the case with each request sent after the one before it has ended."""

    def tokens(self, request: R) -> int:
        return self.prompt_tokens(request) + self.answer_tokens(request)

    def capped_prompt(self, request: R, tokens: int) -> R:
        return self.with_prompt(request, min(tokens, self.prompt_tokens(request)))

    def capped_answer(self, request: R, tokens: int) -> R:
        return self.with_answer(request, min(tokens, self.answer_tokens(request)))

    def short_prompt(self, request: R) -> R:
        return self.capped_prompt(request, self.small_prompt(request))

    def short_answer(self, request: R) -> R:
        return self.capped_answer(request, self.small_answer(request))

    def short(self, request: R) -> R:
        return self.short_answer(self.short_prompt(request))

    def bare(self, request: R) -> R:
        """Return the request with short lengths and no features."""
        return self.short(self.without(request, self.features(request)))


def requests_in(case: Case[R]) -> list[R]:
    """Return the requests of all waves. A request's index in this list is called its place."""
    return [request for wave in case for request in wave]


def edited(case: Case[R], edit: Edit[R], places: Collection[int] | None = None) -> Case[R]:
    """Return the case with the requests at those places edited. With no places, all of them are."""
    place = count()
    chosen = None if places is None else set(places)
    return tuple(
        tuple(edit(request) if chosen is None or next(place) in chosen else request for request in wave)
        for wave in case
    )


def without_places(case: Case[R], places: Collection[int]) -> Case[R]:
    """Return the case without the requests at those places. The others stay in their waves."""
    place = count()
    dropped = set(places)
    return tuple(tuple(request for request in wave if next(place) not in dropped) for wave in case)
