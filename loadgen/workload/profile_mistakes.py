"""Say what is wrong with a profile, in its author's terms rather than pydantic's."""

import difflib
import re
from typing import NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from loadgen.workload.profile import OWN, WRITTEN, BodyKind, Cancel, Images, Kind, Profile, SharedPrefix, Strict
from loadgen.workload.profile_yaml import Place

_MAX_SHOWN = 5  # one mistake is often repeated in every kind
_UNKNOWN_KEY = "extra_forbidden"
_MISSING_KEY = "missing"
_JARGON = re.compile(r"^Value error, | or instance of \w+")


class Mistake(NamedTuple):
    place: Place
    message: str  # it names the last key of the place


def mistakes_in(error: ValidationError) -> list[Mistake]:
    problems = error.errors()
    unknown = [problem for problem in problems if problem["type"] == _UNKNOWN_KEY]
    if unknown:  # a mistyped key is also a missing one, and the typo is what to mend
        others = [problem for problem in problems if problem["type"] not in (_UNKNOWN_KEY, _MISSING_KEY)]
        problems = unknown + others
    return [Mistake(_place(problem), _describe(problem)) for problem in problems[:_MAX_SHOWN]]


def _place(problem: ErrorDetails) -> Place:
    return tuple(step for step in problem["loc"] if step not in (WRITTEN, OWN))


def _describe(problem: ErrorDetails) -> str:
    key = _last_key(_place(problem))
    if problem["type"] == _MISSING_KEY:
        return f"{key} is missing."
    if problem["type"] == _UNKNOWN_KEY:
        return _describe_unknown(key, _owner(problem["loc"]))
    message = _JARGON.sub("", problem["msg"])
    if key:
        return f"{key}: {message}."
    return f"{message}."


def _describe_unknown(key: str, owner: type[Strict]) -> str:
    if owner is BodyKind and key in Kind.model_fields:
        return f"{key} does not go with body, which is sent as it is. Change its fields with params or vary."
    known = list(owner.model_fields | BodyKind.model_fields if owner is Kind else owner.model_fields)
    close = difflib.get_close_matches(key.lower(), known, 1)
    if close:
        return f"unknown key {key}. Did you mean {close[0]}?"
    return f"unknown key {key}. Keys: {', '.join(known)}."


def _last_key(place: Place) -> str:
    for step in reversed(place):
        if isinstance(step, str):
            return step
    return ""


def _owner(place: Place) -> type[Strict]:
    """The model in which the key at `place` was written."""
    match place:
        case [_]:
            return Profile
        case ["requests", _, sort, _]:
            return BodyKind if sort == OWN else Kind
        case [*_, "cancel", _]:
            return Cancel
        case [*_, "images", _]:
            return Images
        case _:
            return SharedPrefix
