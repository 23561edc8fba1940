"""The check that compares a greedy answer with the idle server's answer to the same request.

Batching changes floating-point sums. So where two tokens were nearly tied, a healthy server may pick the other one,
and the text rightly differs from there on. Any other difference is drift.
"""

import json
import math
import re

from loadgen.checks.answers import completion_of
from loadgen.checks.content import starts_as_garbage
from loadgen.checks.reply import Completion, Expected, Reply
from loadgen.model.answers import IdleAnswer, Tie
from loadgen.protocols.answer import Choice, Token

# Logprobs this close are a near tie. Batching moved one by 0.07 on a CPU, and 16-bit logits have steps of up to 0.25.
_NEAR_TIE = 0.75
_CERTAIN = -math.log1p(math.exp(-_NEAR_TIE))  # a token this likely leaves too little for any other to tie with it
_VECTOR_ROUNDING = 0.15  # of an embedding's length, or a cosine of 0.989. Quantised sums move it by a few hundredths.
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]|.*\ufffd.*|bytes:.*")  # it does not appear in the text as it is spelt
_ANY_TOKEN = ""
_SHOWN = 80  # characters of each answer


def find_drift(expected: Expected, reply: Reply) -> str | None:
    """Find a difference from the idle server's answer that rounding in a batch cannot explain."""
    idle = expected.idle
    if not idle:
        return None
    text = reply.first.output
    if not is_beyond_rounding(idle, text):
        return None
    return f"got {text[:_SHOWN]!r}, but the idle server gave {idle.text[:_SHOWN]!r}"


def idle_answer(choice: Choice) -> IdleAnswer:
    return with_ties(completion_of(choice))


def with_ties(completion: Completion) -> IdleAnswer:
    """Return the idle server's answer, with the places at which its logprobs show a near tie."""
    text = completion.output
    unspaced = _unspaced(text)
    ties = []
    place = 0
    for token in completion.tokens:
        if not token.rivals:
            break
        start = place
        if unspaced.startswith(_unspaced(token.text), place):
            place += len(_unspaced(token.text))
        if rivals := _near_rivals(token):
            ties.append(Tie(start, place, rivals))
    return IdleAnswer(text, tuple(ties), known=place, is_vector=bool(completion.vector))


def is_beyond_rounding(idle: IdleAnswer, text: str) -> bool:
    """Return True if no near tie explains how `text` differs from the idle answer.

    Without logprobs, only a gross difference counts: another first word, or garbage from where the two part.
    """
    if idle.is_vector:
        return _are_far_apart(idle.text, text)
    expected = idle.text.strip()
    text = text.strip()
    if text == expected:
        return False
    shared = 0
    while shared < min(len(text), len(expected)) and text[shared] == expected[shared]:
        shared += 1
    place = len(_unspaced(text[:shared]))
    if place < idle.known:
        return not any(_explains(tie, _unspaced(text), place) for tie in idle.ties)
    if starts_as_garbage(text[shared:]):
        return True
    return not idle.known and expected.split()[:1] != text.split()[:1]


def _are_far_apart(idle_json: str, other_json: str) -> bool:
    try:
        expected = json.loads(idle_json)
        return not math.dist(expected, json.loads(other_json)) <= _VECTOR_ROUNDING * math.hypot(*expected)
    except (TypeError, ValueError):  # it has another size, or is not numbers
        return True


def _near_rivals(token: Token) -> tuple[str, ...]:
    best = max(token.rivals.values())
    near = [text for text, logprob in token.rivals.items() if best - logprob < _NEAR_TIE]
    if len(near) == len(token.rivals) and (len(near) > 1 or best < _CERTAIN):  # unlisted tokens may be as near
        return (_ANY_TOKEN,)
    return tuple(
        _ANY_TOKEN if _SPECIAL_TOKEN.fullmatch(text) else _unspaced(text) for text in near if text != token.text
    )


def _explains(tie: Tie, unspaced: str, place: int) -> bool:
    """Return True if the other side of this tie gives a text that first differs at `place`."""
    if tie.start > place:
        return False
    within = place == tie.start or place < tie.end
    return any(unspaced.startswith(rival, tie.start) if rival else within for rival in tie.rivals)


def _unspaced(text: str) -> str:
    """Chat parsers trim and move white space, so places in a text are counted without it."""
    return "".join(text.split())
