"""A canary's answer that is not what the idle server gave."""

import json
import math
import re

from loadgen.checks.answers import Answered, opens_as_garbage
from loadgen.model.answers import IdleAnswer, Tie
from loadgen.protocols.answer import Choice, Token

# Where a greedy answer leaves the idle server's, and whether rounding could have done it.
#
# Batching changes floating-point sums. So a near tie may flip, and the text rightly differs from there on.


# In logprob. Batching moved one by 0.07 on a CPU, and a GPU's 16-bit logits come in steps of up to 0.25.
_NEAR_TIE = 0.75
_SURE = -math.log1p(math.exp(-_NEAR_TIE))  # above this, all other tokens together are no near rival
_VECTOR_ROUNDING = 0.15  # of an embedding's length, or a cosine of 0.989. Quantised sums move it by a few hundredths.
_UNSEEN = re.compile(r"<.*>|\[.*\]|.*\ufffd.*|bytes:.*")  # such a token does not show in the text as it is spelt
_ANY = ""


def idle_answer(choice: Choice) -> IdleAnswer:
    text = choice.said
    bare = _bare(text)
    ties = []
    place = 0
    for token in choice.tokens:
        if not token.rivals:
            break
        start = place
        if bare.startswith(_bare(token.text), place):
            place += len(_bare(token.text))
        if rivals := _near_rivals(token):
            ties.append(Tie(start, place, rivals))
    return IdleAnswer(text, tuple(ties), known=place, is_vector=bool(choice.vector))


def is_beyond_rounding(idle: IdleAnswer, text: str) -> bool:
    """Without logprobs, only a gross difference is: another first word, or garbage from the very place."""
    if idle.is_vector:
        return _are_far_apart(idle.text, text)
    expected = idle.text.strip()
    text = text.strip()
    if text == expected:
        return False
    shared = _shared_start(expected, text)
    place = len(_bare(shared))
    if place < idle.known:
        return not any(_explains(tie, _bare(text), place) for tie in idle.ties)
    if opens_as_garbage(text[len(shared) :]):
        return True
    return not idle.known and expected.split()[:1] != text.split()[:1]


def _are_far_apart(idle: str, other: str) -> bool:
    try:
        expected = json.loads(idle)
        return not math.dist(expected, json.loads(other)) <= _VECTOR_ROUNDING * math.hypot(*expected)
    except (TypeError, ValueError):  # another size, or not numbers
        return True


def _shared_start(one: str, other: str) -> str:
    differing = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differing, len(other))]


def _near_rivals(token: Token) -> tuple[str, ...]:
    best = max(token.rivals.values())
    near = [text for text, logprob in token.rivals.items() if best - logprob < _NEAR_TIE]
    if len(near) == len(token.rivals) and (len(near) > 1 or best < _SURE):  # those not listed may be as near
        return (_ANY,)
    return tuple(_ANY if _UNSEEN.fullmatch(text) else _bare(text) for text in near if text != token.text)


def _explains(tie: Tie, bare: str, place: int) -> bool:
    if tie.start > place:
        return False
    within = place == tie.start or place < tie.end
    return any(bare.startswith(rival, tie.start) if rival else within for rival in tie.rivals)


def _bare(text: str) -> str:
    """Chat parsers trim and move white space, so tokens are placed in the text without it."""
    return "".join(text.split())


# A canary's answer that is not what the idle server gave.


_SHOWN = 80  # characters of each


def find(answered: Answered) -> str | None:
    idle = answered.idle
    if not idle:
        return None
    text = answered.answer.first.said
    if not is_beyond_rounding(idle, text):
        return None
    return f"{text[:_SHOWN]!r} instead of {idle.text[:_SHOWN]!r}"
