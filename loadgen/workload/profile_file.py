"""Load a profile from a built-in name, a YAML file or a Python value, and explain any mistakes in it."""

import difflib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from loadgen.errors import UsageError
from loadgen.workload.profile import OWN, WRITTEN, BodyKind, Cancel, Images, Kind, Profile, SharedPrefix, Strict
from loadgen.workload.textfile import read_text
from loadgen.workload.yamlfile import Place, line_of, read_documents, tidy

DEFAULT = "mixed-length"
_PACKAGE = Path(__file__).parents[1]
_LIMIT = 4 << 20  # anything larger is a data file, and slow to read as YAML
_MAX_SHOWN = 5  # one mistake is often repeated in every kind
_UNKNOWN_KEY = "extra_forbidden"
_MISSING_KEY = "missing"
_JARGON = re.compile(r"^Value error, | or instance of \w+")


def builtin_profiles() -> dict[str, Path]:
    # The wheel carries the folder inside the package; a checkout has it beside the package.
    folder = _PACKAGE / "profiles"
    if not folder.is_dir():
        folder = _PACKAGE.parent / "profiles"
    paths = sorted(folder.glob("*.yaml"), key=lambda path: path.stem)
    return {path.stem: path for path in paths}


def load_profile(name: str) -> Profile:
    """Return the built-in profile of that name, or else the one in that file."""
    if path := builtin_profiles().get(name):
        text = path.read_text("utf-8")
    else:
        path = _existing_file(name)
        text = tidy(read_text(path, _LIMIT))
    documents = read_documents(text, name)
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise UsageError(
            f"{name} is not a profile: it should hold one mapping with a `requests` list.",
            "`loadgen profiles short --yaml` prints an example. A file of requests goes to --data.",
        )
    return _validated(documents[0], path.parent, where=lambda place: f"{name}, line {line_of(text, place)}")


def profile_from(value: dict[str, Any] | list[Any]) -> Profile:
    """Return a profile from what its file would hold, or from its `requests` list alone."""
    if isinstance(value, list):
        value = {"requests": value}
    if not isinstance(value, dict):
        raise UsageError(
            f"profile should be a dict with a `requests` list, or that list, not {type(value).__name__}.",
            "`loadgen profiles short --yaml` prints an example.",
        )
    return _validated(value, Path(), where=_place_in_value)


def _existing_file(name: str) -> Path:
    path = Path(name).expanduser()
    if path.exists():
        return path
    builtin = builtin_profiles()
    message = f"There is no profile or file named {name}."
    close = difflib.get_close_matches(name, builtin, 1)
    if close:
        raise UsageError(message, f"Did you mean {close[0]}?")
    raise UsageError(message, f"Built in: {', '.join(builtin)}.")


def _validated(fields: dict[Any, Any], folder: Path, where: Callable[[Place], str]) -> Profile:
    """Check the fields. Files that they name are looked for in `folder`, and `where` describes a mistake's place."""
    try:
        return Profile.model_validate(_without_blanks(fields), context=folder)
    except ValidationError as error:
        lines = [f"{where(mistake.place)}: {mistake.message}" for mistake in _mistakes_in(error)]
        raise UsageError("\n".join(lines)) from None


def _without_blanks(fields: Any) -> Any:
    """Drop known keys that have no value, such as a bare `params:`, and the `$schema` that editors use."""
    if not isinstance(fields, dict):
        return fields
    known = Profile.model_fields | Kind.model_fields | BodyKind.model_fields
    kept = {str(key): value for key, value in fields.items() if value is not None or key not in known}
    kept.pop("$schema", None)
    kinds = kept.get("requests")
    if isinstance(kinds, list):
        kept["requests"] = [_without_blanks(kind) for kind in kinds]
    return kept


def _place_in_value(place: Place) -> str:
    """Return a place such as `profile, requests[1].cancel`. A last key is left out, since the message names it."""
    if place and isinstance(place[-1], str):
        place = place[:-1]
    if not place:
        return "profile"
    path = ""
    for step in place:
        if isinstance(step, int):
            path += f"[{step}]"
        else:
            path += f".{step}"
    return f"profile, {path.removeprefix('.')}"


class _Mistake(NamedTuple):
    place: Place
    message: str  # it names the last key of the place


def _mistakes_in(error: ValidationError) -> list[_Mistake]:
    """Describe pydantic's errors in the terms of the profile's author."""
    problems = error.errors()
    unknown = [problem for problem in problems if problem["type"] == _UNKNOWN_KEY]
    if unknown:  # a mistyped key is also a missing one, and the typo is what to fix
        others = [problem for problem in problems if problem["type"] not in (_UNKNOWN_KEY, _MISSING_KEY)]
        problems = unknown + others
    return [_Mistake(_place(problem), _describe(problem)) for problem in problems[:_MAX_SHOWN]]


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
    """Return the model in which the key at `place` was written."""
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
