"""What healthy models and servers do that looks like a bug. A habit adjusts each request as it arrives."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from loadgen.sim.generation import DEFAULT_TEMPERATURE, Generation
from loadgen.sim.language import digest

Habit = Callable[[Generation], None]


def _manner(trait: str, one_prompt_in: int = 1) -> Habit:
    """The prompt alone decides, and for each trait apart, so load has no part in it."""

    def apply(generation: Generation) -> None:
        if digest(f"{trait} {generation.digest}") % one_prompt_in == 0:
            generation.manner = replace(generation.manner, **{trait: True})

    return apply


def _overrule(**wishes: Any) -> Habit:
    def apply(generation: Generation) -> None:
        generation.wishes = replace(generation.wishes, **wishes)

    return apply


HABITS = {
    "loops": _manner("loops", one_prompt_in=4),
    "rambles": _manner("rambles"),
    "mute": _manner("mute", one_prompt_in=5),
    "ties": _manner("ties"),
    "thinks": _manner("thinks"),
    "pings": _manner("pings"),
    "unrepeatable": _overrule(temperature=DEFAULT_TEMPERATURE, seed=None),
    "no-logprobs": _overrule(top_logprobs=None),
    "ignores-n": _overrule(choices=1),
    "ignores-schema": _overrule(schema=None, tool=None),
}


def parse_habit(name: str) -> Habit:
    """Raises ValueError, with words for the user."""
    if name not in HABITS:
        raise ValueError(f"there is no habit {name!r}")
    return HABITS[name]


HELP = f"Be odd in a way that is no bug. Can be repeated. Habits: {', '.join(HABITS)}."
