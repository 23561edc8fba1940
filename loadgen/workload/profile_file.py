"""Get a profile: a built-in one, a user's file, or a value from Python."""

import difflib
import re
import textwrap
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from loadgen.errors import UsageError
from loadgen.workload.profile import OWN, WRITTEN, BodyKind, Cancel, Images, Kind, Profile, SharedPrefix, Strict
from loadgen.workload.textfile import read_text

# YAML as people write it, and the line on which a value stands.


Place = tuple[int | str, ...]  # the keys and indexes that lead to a value

_MERGE_KEY = "<<"
# With every alias written out. A few lines of aliases can otherwise stand for gigabytes.
_MOST_VALUES = 500_000
_MOST_CHARACTERS = 16 << 20
_DEBRIS = re.compile(r"(?m)^```\w*[ \t]*$|[\u200b\x1a\0]")
_INDENT = re.compile(r"(?m)^[ \t\u00a0]+")
_TRAILING_SPACE = re.compile(r"(?m)[ \t]+$")
_ODD_SPACE_AFTER_KEY = re.compile(r"(?m)^( *(?:- )?\w+:)[\t\u00a0]+")
_GROUPED_NUMBER = re.compile(r"\b((?:median|p99|tokens|pool|context_window)\s*:\s*|\d\.\.)(\d{1,3}(?:,\d{3})+)\b")


def _check_size(root: yaml.Node) -> None:
    """Counting stops at the limit, so it also ends for an alias that holds itself."""
    waiting = [root]
    values = characters = 0
    while waiting:
        node = waiting.pop()
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
            inner = []
        elif isinstance(node, yaml.MappingNode):
            inner = [part for pair in node.value for part in pair]
        else:
            inner = node.value
        values += len(inner)
        waiting += inner
        if values > _MOST_VALUES or characters > _MOST_CHARACTERS:
            raise _TooLarge


class _TooLarge(Exception):
    pass


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        _check_size(node)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuses a key that appears twice, where PyYAML would silently keep the last."""
        seen = set()
        for key, _ in node.value:
            name = str(key.value)
            if name in seen and name != _MERGE_KEY:
                raise yaml.MarkedYAMLError(problem=f"the key {name} appears twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: Any) -> int:
        if node.value.isdigit():
            return int(node.value)
        return self.construct_yaml_int(node)


# YAML 1.1 reads 1e-5 as text, 0512 as octal and 2024-01-01 as a date. People mean none of those.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def tidy(text: str) -> str:
    """Undo what editors and chat windows do to YAML. Every line keeps its number."""
    text = _DEBRIS.sub("", text)
    text = _INDENT.sub(_as_spaces, text)
    text = _TRAILING_SPACE.sub("", text)
    text = _ODD_SPACE_AFTER_KEY.sub(r"\1 ", text)
    # Inside braces YAML would split 8,192 at its comma. Each end of a range takes a pass.
    text = _GROUPED_NUMBER.sub(_without_commas, text)
    text = _GROUPED_NUMBER.sub(_without_commas, text)
    return textwrap.dedent(text)


def _as_spaces(indent: re.Match[str]) -> str:
    return indent[0].replace("\t", "  ").replace("\u00a0", " ")


def _without_commas(found: re.Match[str]) -> str:
    lead, number = found.groups()
    return f"{lead}{number.replace(',', '')}"


def read_documents(text: str, name: str) -> list[Any]:
    """The first two documents that are not empty: enough to tell whether there is just one."""
    try:
        documents = (document for document in yaml.load_all(text, _Loader) if document is not None)
        return list(islice(documents, 2))
    except _TooLarge:
        limits = f"{_MOST_VALUES:,} values and {_MOST_CHARACTERS >> 20} MB"
        raise UsageError(f"{name} is too large with its aliases written out.", f"The limits are {limits}.") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        hint = "A profile is YAML. Check the indentation, and quote text that holds ': ' or starts with a sign."
        raise UsageError(_syntax_message(error, name), hint) from None


def _syntax_message(error: Exception, name: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError):
        return f"{name}: {error}."
    problem = error.problem or error
    if error.problem_mark is None:
        return f"{name}: {problem}."
    return f"{name}, line {error.problem_mark.line + 1}: {problem}."


def line_of(text: str, place: Place) -> int:
    """The line of a place in the first mapping or, for one that is missing, of what should hold it."""
    documents = yaml.compose_all(text, _Loader)
    node: yaml.Node = next(root for root in documents if isinstance(root, yaml.MappingNode))
    line = node.start_mark.line
    for step in place:
        if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            node = node.value[step]
            line = node.start_mark.line
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if key.value == step:
                    node = value
                    line = key.start_mark.line
    return line + 1


# Say what is wrong with a profile, in its author's terms rather than pydantic's.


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


# Get a profile: a built-in one, a user's file, or a value from Python.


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
