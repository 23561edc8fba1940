"""Prompts that land on their length where words cost several tokens, by the costs that preflight stored."""

from functools import cache
from itertools import chain, repeat
from typing import NamedTuple

from loadgen.model.endpoint import Calibration
from loadgen.workload import prompts


class Sized(NamedTuple):
    text: str
    tokens: int  # with the chat template's


@cache
def _table(costs: str) -> dict[str, int]:
    return dict(zip(prompts.VOCABULARY, map(int, costs), strict=False))


def count(words: list[str], calibration: Calibration) -> int:
    costs = _table(calibration.word_costs)
    opening = _table(calibration.opening_costs).get(words[0], 1)
    return calibration.overhead + opening + sum(map(costs.get, words[1:], repeat(1)))


def sized(text: str, tokens: int, calibration: Calibration, shared: int = 0) -> Sized:
    """`text`, written for `tokens` by the average word, made that long. Its first `shared` words stay."""
    if not calibration.word_costs:
        return Sized(text, prompts.tokens_for(text.count(" ") + 1, calibration))
    costs = _table(calibration.word_costs)
    words = text.split()
    over = count(words, calibration) - tokens
    kept = shared + prompts.MIN_WORDS  # these make it unlike any other
    end = len(words) - prompts.ask_words(words)
    body = words[:end]
    ask = words[end:]
    while over > 0 and len(body) > kept:
        over -= costs.get(body.pop(), 1)
    while over > 0 and ask:
        over -= costs.get(ask.pop(), 1)
    for word in chain(reversed(words[shared:end]), prompts.WORDS):
        if over >= 0:
            break
        if costs.get(word, 1) <= -over:
            body.append(word)
            over += costs.get(word, 1)
    return Sized(" ".join(body + ask), tokens + over)
