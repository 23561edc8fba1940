"""Get a profile: a built-in one, a user's file, or a value from Python."""

import difflib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from loadgen.errors import UsageError
from loadgen.workload.profile import Profile
from loadgen.workload.profile_mistakes import mistakes_in
from loadgen.workload.profile_yaml import Place, line_of, read_documents, tidy
from loadgen.workload.textfile import read_text

DEFAULT = "mixed-length"
_PACKAGE = Path(__file__).parents[1]
_LIMIT = 4 << 20  # anything larger is a data file, and slow to read as YAML


def builtin_profiles() -> dict[str, Path]:
    # The wheel carries the folder inside the package; a checkout has it beside the package.
    folder = _PACKAGE / "profiles"
    if not folder.is_dir():
        folder = _PACKAGE.parent / "profiles"
    paths = sorted(folder.glob("*.yaml"), key=lambda path: path.stem)
    return {path.stem: path for path in paths}


def load_profile(name: str) -> Profile:
    """The built-in profile of that name, or else the file."""
    path = _find(name)
    text = tidy(read_text(path, _LIMIT))
    documents = read_documents(text, name)
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise UsageError(
            f"{name} is not a profile: it should hold one mapping with a `requests` list.",
            "`loadgen profiles short --yaml` prints an example. A file of requests goes to --data.",
        )
    return _validated(documents[0], path.parent, where=lambda place: f"{name}, line {line_of(text, place)}")


def profile_from(value: dict[str, Any] | list[Any]) -> Profile:
    """From what a profile's file would hold, or from its `requests` list alone."""
    if isinstance(value, list):
        value = {"requests": value}
    if not isinstance(value, dict):
        raise UsageError(
            f"profile should be a dict with a `requests` list, or that list, not {type(value).__name__}.",
            "`loadgen profiles short --yaml` prints an example.",
        )
    return _validated(value, Path(), where=_place_in_value)


def _find(name: str) -> Path:
    builtin = builtin_profiles()
    if name in builtin:
        return builtin[name]
    path = Path(name).expanduser()
    if path.exists():
        return path
    message = f"There is no profile or file named {name}."
    close = difflib.get_close_matches(name, builtin, 1)
    if close:
        raise UsageError(message, f"Did you mean {close[0]}?")
    raise UsageError(message, f"Built in: {', '.join(builtin)}.")


def _validated(fields: dict[Any, Any], folder: Path, where: Callable[[Place], str]) -> Profile:
    """The files that it names are looked for in `folder`."""
    try:
        return Profile.model_validate(_without_blanks(fields), context=folder)
    except ValidationError as error:
        lines = [f"{where(mistake.place)}: {mistake.message}" for mistake in mistakes_in(error)]
        raise UsageError("\n".join(lines)) from None


def _without_blanks(fields: Any) -> Any:
    """`params:` with nothing after it means none. `$schema` is there for editors."""
    if not isinstance(fields, dict):
        return fields
    kept = {key: value for key, value in fields.items() if value is not None}
    kept.pop("$schema", None)
    kinds = kept.get("requests")
    if isinstance(kinds, list):
        kept["requests"] = [_without_blanks(kind) for kind in kinds]
    return kept


def _place_in_value(place: Place) -> str:
    """Such as `profile, requests[1].cancel`. A last key is left to the message, which names it."""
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
