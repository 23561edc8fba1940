"""What shrinking showed."""

from collections import Counter

from loadgen.errors import Inconclusive, StopReason
from loadgen.model.finding import Finding, Instead, Threshold, Traits
from loadgen.text import one_line
from loadgen.units import plural

_KINDS_LISTED = 4
_OPTION_WIDTH = 60
_TIMINGS = {
    "burst": "at once",
    "sequence": "one after another",
    "waves": "in waves, each after the last has ended",
    "recorded": "on their recorded timing",
}
_ALONE = {"pass": "each passes alone", "other": "alone, one of them fails in another way"}


def describe_finding(finding: Finding) -> str:
    """Reads on from "The failure"."""
    parts = _what_it_needs(finding)
    if finding.alone:
        parts.append(_ALONE[finding.alone])
    parts.append(f"{finding.reproduced} of {plural(finding.attempts, 'attempt')}")
    if finding.only_worn:
        parts.append("it never showed on a fresh server, so earlier requests may play a part")
    return "; ".join(parts)


def script_missed(said: str | None) -> Inconclusive:
    what = f"It said: {said}" if said is not None else "It did not end in time."
    return Inconclusive(
        f"repro.py did not reproduce it. {what}",
        "Try `loadgen replay` on this folder: its timing is finer than the script's.",
        StopReason.NOT_REPRODUCED,
    )


def _what_it_needs(finding: Finding) -> list[str]:
    count = len(finding.requests)
    if not finding.minimal:
        return [
            f"still shows with {plural(count, 'request')} of {finding.prompt_tokens:,} prompt tokens in all",
            "the search was cut short, so a smaller case may exist",
        ]
    if finding.limit == "tokens":
        return [
            f"is a token budget, not a limit on requests: it needs about {finding.prompt_tokens:,} prompt tokens "
            f"in flight ({finding.all_tokens:,} with the answers), here as {count} requests at once",
            f"{count + 1} requests with as many tokens fail too, and {_instead(finding.under_limit, 2)} "
            "with a fifth fewer",
        ]
    if finding.limit == "requests":
        parts = [f"is a limit on requests in flight: it needs {count} requests at once, however small their prompts"]
        if finding.under_limit:
            parts.append(f"{count - 1} {_instead(finding.under_limit, count - 1)}")
        return parts
    if count == 1:
        return [f"needs no load, as one request is enough: {_group(finding.requests[0], 1)}"]
    parts = [f"needs {count} requests {_TIMINGS[finding.timing]}: {_groups(finding.requests)}"]
    if finding.timing == "sequence":
        parts.append("it depends on history, not on load")
    return parts


def _groups(requests: tuple[Traits, ...]) -> str:
    groups = [_group(traits, count) for traits, count in Counter(requests).items()]
    if len(groups) > _KINDS_LISTED:
        groups[_KINDS_LISTED:] = ["others"]
    return ", and ".join(groups)


def _group(traits: Traits, count: int) -> str:
    needs = " and ".join(_needs(traits))
    if count == 1:
        return f"one with {needs}" if needs else "any small request"
    return f"{count} with {needs}" if needs else f"{count} small ones"


def _needs(traits: Traits) -> list[str]:
    needs = ["a known answer (a canary)"] if traits.canary else []
    if traits.prompt:
        needs.append(f"a prompt of at least {traits.prompt.least:,} tokens{_below(traits.prompt)}")
    if traits.answer:
        needs.append(f"max_tokens of at least {traits.answer.least:,}{_below(traits.answer)}")
    needs += [one_line(f"{name}={value}", _OPTION_WIDTH) for name, value in traits.options]
    if (messages := traits.own_messages) is not None:
        needs.append(f"a conversation of {messages} messages" if messages > 1 else "its own text")
    if (after := traits.hang_up_tokens) is not None:
        needs.append(f"a hang-up after {plural(after, 'token')}" if after else "a hang-up before the first token")
    elif traits.hangs_up_on_time:
        needs.append("a hang-up at a set moment")
    return needs


def _below(threshold: Threshold) -> str:
    below = threshold.below
    return f" ({below.tokens:,} {_instead(below.instead, 1)})" if below else ""


def _instead(what: Instead | None, count: int) -> str:
    if what == "other":
        return "fails in another way" if count == 1 else "fail in another way"
    return "passes" if count == 1 else "pass"
