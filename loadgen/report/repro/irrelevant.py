"""What a shrink took away without losing the failure."""

from collections.abc import Sequence

from loadgen.model.request import PLAIN, Request
from loadgen.protocols.bodies import options_in


def taken_away(original: Sequence[Request], final: Sequence[Request]) -> tuple[str, ...]:
    phrases = []
    if len(final) < len(original):
        phrases.append(f"{len(original) - len(final):,} of the {len(original):,} requests that first showed it")
    if all(request.kind == PLAIN for request in final):
        phrases.append("the words of the prompts")
    if (now := _longest_prompt(final)) < (before := _longest_prompt(original)):
        phrases.append(f"long prompts: the longest had {before:,} tokens, and now has {now:,}")
    if 0 < (now := _longest_answer(final)) < (before := _longest_answer(original)):
        phrases.append(f"long answers: the highest limit was {before:,} tokens, and is now {now:,}")
    if fields := sorted(_fields(original) - _fields(final)):
        phrases.append(f"the field{'s' if len(fields) > 1 else ''} {', '.join(fields)}")
    if _hang_up(original) and not _hang_up(final):
        phrases.append("clients that hang up")
    if len(final) > 1 and any(request.at for request in original) and not any(request.at for request in final):
        phrases.append("the gaps between the requests")
    return tuple(phrases)


def _longest_prompt(case: Sequence[Request]) -> int:
    return max(request.input_tokens for request in case)


def _longest_answer(case: Sequence[Request]) -> int:
    return max(request.answer_tokens for request in case)


def _fields(case: Sequence[Request]) -> set[str]:
    return {name for request in case for name in options_in(request.body)}


def _hang_up(case: Sequence[Request]) -> bool:
    return any(request.hang_up_tokens is not None for request in case)
