"""Sets a wrong answer beside the right one, with the words that differ marked."""

import re
from difflib import SequenceMatcher
from typing import NamedTuple

from loadgen.model.failure import Incident

# A word with the space after it. Text that has no spaces, such as Chinese, is compared in short pieces.
_WORD = re.compile(r"\S{1,12}\s*|\s+")
_SHORTEST_MATCH = 3  # words. Unrelated answers share single words by chance.


class Span(NamedTuple):
    text: str
    differs: bool


class AnswerComparison(NamedTuple):
    prompt: str
    wrong: list[Span]
    right: list[Span] | None  # None if the idle server gave no right answer to compare with


def compare_answers(incident: Incident) -> AnswerComparison | None:
    """Return the prompt and both answers, or None if there is nothing that a page may show.

    A page is made to be shared, so it never shows the user's own prompts, or whole answers to them.
    """
    stored = incident.wrong_answer
    if not stored or incident.holds_user_prompts:
        return None
    if stored.idle_answer is None:
        return AnswerComparison(stored.prompt, [Span(stored.answer, differs=False)], None)
    if stored.answer == stored.idle_answer:  # the text was right, and something else was wrong, such as a token count
        return None
    return AnswerComparison(stored.prompt, *_mark_differences(stored.answer, stored.idle_answer))


def _mark_differences(wrong: str, right: str) -> tuple[list[Span], list[Span]]:
    wrong_words = _WORD.findall(wrong)
    right_words = _WORD.findall(right)
    matcher = SequenceMatcher(a=[word.strip() for word in wrong_words], b=[word.strip() for word in right_words])
    matches = [
        match
        for match in matcher.get_matching_blocks()
        if match.size >= _SHORTEST_MATCH or match.a == match.b == 0  # a shared opening counts, however short
    ]
    return (
        _spans(wrong_words, [(match.a, match.a + match.size) for match in matches]),
        _spans(right_words, [(match.b, match.b + match.size) for match in matches]),
    )


def _spans(words: list[str], shared: list[tuple[int, int]]) -> list[Span]:
    """Join the words into spans. `shared` holds the start and end of each run that both answers have."""
    spans = []
    place = 0
    for start, end in shared:
        spans.append(Span("".join(words[place:start]), differs=True))
        spans.append(Span("".join(words[start:end]), differs=False))
        place = end
    spans.append(Span("".join(words[place:]), differs=True))
    return [span for span in spans if span.text]
