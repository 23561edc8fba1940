"""Find and read profiles, and say what is wrong with one."""

import difflib
import re
import textwrap
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from loadgen.errors import UsageError
from loadgen.workload.profile import Cancel, Kind, Profile, SharedPrefix, Strict
from loadgen.workload.textfile import read_text

DEFAULT = "mixed-length"
_PACKAGE = Path(__file__).parents[1]
_LIMIT = 4 << 20


def builtin_profiles() -> dict[str, Path]:
    # The wheel carries the folder inside the package; a checkout has it beside the package.
    folder = _PACKAGE / "profiles" if (_PACKAGE / "profiles").is_dir() else _PACKAGE.parent / "profiles"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem)}


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen and name != "<<":
                raise yaml.MarkedYAMLError(problem=f"the key {name} appears twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: Any) -> int:
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


# YAML 1.1 reads 1e-5 as text, 0512 as octal and 2024-01-01 as a date. People mean none of those.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def load_profile(name: str) -> Profile:
    builtin = builtin_profiles()
    path = builtin.get(name) or Path(name).expanduser()
    if not path.exists():
        close = difflib.get_close_matches(name, builtin, 1)
        raise UsageError(
            f"There is no profile or file named {name}.",
            f"Did you mean {close[0]}?" if close else f"Built in: {', '.join(builtin)}.",
        )
    text = _tidy(read_text(path, _LIMIT))
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{name}, line {mark.line + 1}" if mark else name
        hint = "A profile is YAML. Check the indentation, and quote text that holds ': ' or starts with a sign."
        raise UsageError(f"{where}: {getattr(error, 'problem', None) or error}.", hint) from None
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise UsageError(
            f"{name} is not a profile: it should hold one mapping with a `requests` list.",
            "`loadgen profiles short --yaml` prints an example. A file of requests goes to --data.",
        )
    try:
        return Profile.model_validate(_without_blanks(documents[0]))
    except ValidationError as error:
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        if problems[0]["type"] == "extra_forbidden":  # a mistyped key is also a missing one
            problems = [problem for problem in problems if problem["type"] != "missing"]
        root = next(node for node in yaml.compose_all(text, _Loader) if isinstance(node, yaml.MappingNode))
        lines = [f"{name}, line {_line(root, p['loc'])}: {_describe(p)}" for p in problems[:5]]
        raise UsageError("\n".join(lines)) from None


def _tidy(text: str) -> str:
    """Undo what editors and chat windows do to YAML."""
    text = re.sub(r"(?m)^```\w*[ \t]*$|[\u200b\x1a\0]", "", text)
    text = re.sub(r"(?m)^[ \t\u00a0]+", lambda m: m[0].replace("\t", "  ").replace("\u00a0", " "), text)
    text = re.sub(r"(?m)[ \t]+$", "", text)
    text = re.sub(r"(?m)^( *(?:- )?\w+:)[\t\u00a0]+", r"\1 ", text)
    # Inside braces YAML would split 8,192 at its comma.
    grouped = r"\b((?:median|p99|tokens|pool|context_window)\s*:\s*|\d\.\.)(\d{1,3}(?:,\d{3})+)\b"
    for _ in range(2):
        text = re.sub(grouped, lambda m: m[1] + m[2].replace(",", ""), text)
    return textwrap.dedent(text)


def _without_blanks(fields: dict[Any, Any]) -> dict[Any, Any]:
    """`params:` with nothing after it means none."""
    kept = {key: value for key, value in fields.items() if value is not None and key != "$schema"}
    if isinstance(kinds := kept.get("requests"), list):
        kept["requests"] = [_without_blanks(kind) if isinstance(kind, dict) else kind for kind in kinds]
    return kept


def _line(node: yaml.Node, place: tuple[int | str, ...]) -> int:
    line = node.start_mark.line
    for step in place:
        if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            node = node.value[step]
            line = node.start_mark.line
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if key.value == step:
                    node, line = value, key.start_mark.line
    return line + 1


def _describe(problem: ErrorDetails) -> str:
    place = problem["loc"]
    key = next((step for step in reversed(place) if isinstance(step, str)), "")
    if problem["type"] == "missing":
        return f"{key} is missing."
    if problem["type"] == "extra_forbidden":
        owners: dict[int, type[Strict]] = {1: Profile, 3: Kind}
        owner = owners.get(len(place)) or (Cancel if "cancel" in place else SharedPrefix)
        known = list(owner.model_fields)
        close = difflib.get_close_matches(key.lower(), known, 1)
        return f"unknown key {key}. " + (f"Did you mean {close[0]}?" if close else f"Keys: {', '.join(known)}.")
    message = re.sub(r"^Value error, | or instance of \w+", "", problem["msg"])
    return f"{key}: {message}." if key else f"{message}."
