"""The simulated model: each word follows from the whole prompt and from every word before it."""

import hashlib
import math
import random
from typing import NamedTuple

_STORY = """
one day my old friend came home and told us how he had seen far more than we ever did on a long road through the hills
where small towns keep their doors open all night so that any tired man or woman can sit by warm fires eat good bread
hear new songs about ships rivers kings then sleep until first light when birds call from tall green trees while young
children run down to school past fields full of horses which never seem afraid because people there are kind even if
winter brings cold rain with little work for them but summer always comes again
"""
VOCABULARY = tuple(dict.fromkeys(_STORY.split()))
MOST_RIVALS = 20  # as many top_logprobs as OpenAI gives

_CLEAR_GAP = 2.0  # between the logprobs of one word and the next likeliest: far more than batching moves them
_TIE_GAP = 0.02  # less than a half-precision cache was seen to move them
_STEPS_TO_A_TIE = 6  # so that most short answers hold one
_FLIP_CHANCE = 0.5
# Knuth's 64-bit congruential generator. Only its high bits are any good.
_MULTIPLIER = 6364136223846793005
_MASK = 2**64 - 1
_PLACE_SHIFT = 40
_TIE_SHIFT = 24

Ranking = tuple[str, ...]  # the likeliest tokens at one step, best first


def _ranking(place: int) -> Ranking:
    return tuple(f" {VOCABULARY[(place + rank) % len(VOCABULARY)]}" for rank in range(MOST_RIVALS))


def _logprobs(first_gap: float) -> tuple[float, ...]:
    scores = [0.0] + [-first_gap - _CLEAR_GAP * rank for rank in range(MOST_RIVALS - 1)]
    total = math.log(sum(map(math.exp, scores)))
    return tuple(round(score - total, 4) for score in scores)


_RANKINGS = [_ranking(place) for place in range(len(VOCABULARY))]
_CLEAR = _logprobs(_CLEAR_GAP)
_TIED = _logprobs(_TIE_GAP)


class Token(NamedTuple):
    text: str
    rank: int = 0  # among the likeliest at its step
    ranking: Ranking = _RANKINGS[0]
    logprobs: tuple[float, ...] = _CLEAR  # by rank
    thought: bool = False

    @property
    def logprob(self) -> float:
        return self.logprobs[self.rank]

    def rivals(self, count: int) -> list[tuple[str, float]]:
        """The likeliest tokens at its step, with their logprobs."""
        texts = list(self.ranking)
        texts[self.rank] = self.text
        return list(zip(texts[:count], self.logprobs, strict=False))


class Sampler(NamedTuple):
    rng: random.Random
    temperature: float
    ties: bool  # some steps have no clear winner
    crowded: bool  # other requests are in the batch, which changes floating-point sums

    def rank(self, tied: bool) -> int:
        if self.temperature <= 0:
            return 0
        # Each rank is less likely than the last by the same factor, so the rank is geometric.
        rank = int(self.rng.expovariate(_CLEAR_GAP) * self.temperature)
        if tied:
            rank += self.rng.getrandbits(1)
        return min(rank, MOST_RIVALS - 1)


def digest(text: str) -> int:
    """The same in every process, which `hash` is not."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


def prose(context: int, count: int, sampler: Sampler) -> list[Token]:
    """`context` is the prompt's digest. A word that differs changes every word after it."""
    tokens = []
    for _ in range(count):
        place = (context >> _PLACE_SHIFT) % len(VOCABULARY)
        tied = sampler.ties and (context >> _TIE_SHIFT) % _STEPS_TO_A_TIE == 0
        ranking = _RANKINGS[place]
        if tied and sampler.crowded and random.random() < _FLIP_CHANCE:
            ranking = (ranking[1], ranking[0], *ranking[2:])
        rank = sampler.rank(tied)
        text = ranking[rank]
        tokens.append(Token(text, rank, ranking, _TIED if tied else _CLEAR))
        context = ((context + int.from_bytes(text.encode())) * _MULTIPLIER) & _MASK
    return tokens
