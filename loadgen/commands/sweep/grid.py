"""Parses `--grid`, and works out whether each name sets an option, fills a placeholder in a command, or both."""

import difflib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping

from loadgen.config.curl.arguments import is_the_line
from loadgen.config.options import Options, RequestOptions, Settings, WorkloadOptions, as_flag, flag, names_in
from loadgen.config.placeholders import NAME, names_in_command
from loadgen.errors import UsageError
from loadgen.model.sweep import Dimension, Grid
from loadgen.model.trial import AXES
from loadgen.text import one_line

_MOST_CELLS = 256  # each is a whole ramp, so even this many take a night
PARAM = "param"
_PARAM_PREFIX = "param."
_TARGETS = ("model", "api")  # they choose what is tested, as a server's flags do
_SIZES = ("input_tokens", "output_tokens", "concurrency")  # part of the workload, even if the command uses them too
_OPTIONS = (
    *(name for name in names_in((WorkloadOptions, RequestOptions)) if name != PARAM),
    *("think_time", "concurrency", "arrivals"),
    *_TARGETS,
)
# A comma does not end a value inside brackets, inside a JSON string, or after a backslash.
_PIECE = re.compile(r'\\,|"(?:[^"\\]|\\.)*"|.', re.S)
_EXAMPLE = "such as --grid input-tokens=512,2k,8k"

Lists = dict[str, tuple[str, ...]]  # the values of each name, as text


class GridOptions(Options):
    panel = "Sweep"
    grid: list[str] = flag(
        [], "NAME=A,B,C", "A workload flag, param.KEY, or a {NAME} in --server-cmd, and its values. Can be repeated."
    )


def read_lists(given: object) -> Lists:
    """Parse a list of `NAME=A,B,C` texts, or a mapping of names to values from the Python API."""
    lists: Lists = {}
    for name, values in _pairs(given):
        if not re.fullmatch(NAME, name, re.ASCII):
            raise UsageError(f"--grid: {one_line(name)!r} is not a name.", f"Write it as NAME=A,B,C, {_EXAMPLE}.")
        if _option_named(name) in map(_option_named, lists):
            raise UsageError(f"--grid {name} is given twice.", "Give all of its values in one list.")
        _check_values(name, values)
        lists[name] = values
    return lists


def make_grid(lists: Lists, settings: Settings) -> Grid:
    if not lists:
        raise UsageError("A sweep needs a --grid.", f"Add one, {_EXAMPLE}.")
    count = math.prod(map(len, lists.values()))
    if count > _MOST_CELLS:
        message = f"The grid has {count:,} cells, and each is a whole ramp."
        raise UsageError(message, f"Keep it to {_MOST_CELLS}, with fewer values or in several sweeps.")
    return [_dimension(name, values, settings) for name, values in lists.items()]


def param_key(dimension: Dimension) -> str:
    return dimension.name.removeprefix(_PARAM_PREFIX)


def as_text(dimension: Dimension) -> str:
    """Return the dimension as it is written after `--grid`."""
    values = (value if _split(value) == (value,) else value.replace(",", "\\,") for value in dimension.values)
    return f"{dimension.name}={','.join(values)}"


def _pairs(given: object) -> Iterator[tuple[str, tuple[str, ...]]]:
    if isinstance(given, Mapping):
        for name, values in given.items():
            yield str(name), _texts(str(name), values)
        return
    for text in given if isinstance(given, list | tuple) else [given] if given else []:
        name, sign, values = str(text).partition("=")
        if not sign:
            raise UsageError(f"--grid {one_line(name)} has no values.", f"Write it as NAME=A,B,C, {_EXAMPLE}.")
        yield name.strip().removeprefix("--"), _split(values)


def _split(text: str, brackets: bool = True) -> tuple[str, ...]:
    values = [""]
    depth = 0
    for piece in _PIECE.findall(text):
        if piece == "," and not depth:
            values.append("")
            continue
        if brackets and piece in ("[", "{"):
            depth += 1
        elif piece in ("]", "}"):
            depth = max(0, depth - 1)
        values[-1] += "," if piece == "\\," else piece
    if depth:  # a bracket that is never closed must not swallow the values after it
        return _split(text, brackets=False)
    return tuple(value.strip() for value in values)


def _texts(name: str, values: object) -> tuple[str, ...]:
    if isinstance(values, str):
        return _split(values)
    if not isinstance(values, list | tuple | range):
        raise UsageError(f"grid: the values of {name} are not a list.", f'Write it as {{"{name}": [1, 2, 8]}}.')
    return tuple(_text(name, value) for value in values[: _MOST_CELLS + 1])


def _text(name: str, value: object) -> str:
    """Return a value from the Python API as it would be typed on the command line."""
    if isinstance(value, str | os.PathLike):
        return str(value)
    option = _option_named(name)
    if isinstance(value, dict | list | tuple) and option in WorkloadOptions.model_fields.keys() - _SIZES:
        raise UsageError(f"grid: a value of {name} is not a path.", "Save each to a file, whose name labels its cells.")
    if isinstance(value, list | tuple) and option in _OPTIONS:
        return "..".join(map(str, value))
    if isinstance(value, dict) and option in _OPTIONS:
        return "{" + ", ".join(f"{key}: {item}" for key, item in sorted(value.items())) + "}"
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"grid: a value of {name} is not plain JSON data ({error}).") from None


def _check_values(name: str, values: tuple[str, ...]) -> None:
    if not any(values):
        raise UsageError(f"--grid {name} has no values.", f"Write it as {name}=A,B,C.")
    if any("\0" in value for value in values):
        raise UsageError(f"--grid {name} has a value with a null character.", "Remove the character.")
    if name == "curl" and any(map(is_the_line, values)):  # values are shown and stored
        raise UsageError("--grid curl takes files.", "Save each line to a file, whose name labels its cells.")
    seen = set()
    for value in values:
        if value in seen:
            raise repeated(name, value, value)
        seen.add(value)


def repeated(name: str, one: str, other: str) -> UsageError:
    what = f"{one_line(one)!r} twice" if one == other else f"{one_line(one)} and {one_line(other)}, which are the same"
    return UsageError(f"--grid {name} has {what}.", "Give each value once. To repeat cells, add --grid seed=1,2,3.")


def _option_named(name: str) -> str:
    return name if name.startswith(_PARAM_PREFIX) else name.replace("-", "_")


def _dimension(name: str, values: tuple[str, ...], settings: Settings) -> Dimension:
    placeholders = names_in_command(settings.server_cmd or settings.restart_cmd or "")
    in_command = name in placeholders
    option = None
    if refusal := _why_not_an_option(name, settings, placeholders):
        if not in_command:
            raise refusal
    else:
        option = PARAM if name.startswith(_PARAM_PREFIX) else _option_named(name)
    if option and "" in values:
        raise UsageError(f"--grid {name} has an empty value.", "Take out the stray comma.")
    configures = option in _TARGETS or (in_command and option not in _SIZES)
    return Dimension(name=name, values=values, option=option, in_command=in_command, configures=configures)


def _why_not_an_option(name: str, settings: Settings, placeholders: list[str]) -> UsageError | None:
    """Return the error that says why the name cannot set an option, or None if it can."""
    option = _option_named(name)
    key = name.removeprefix(_PARAM_PREFIX)
    if key and key != name:
        return _given_too(name, f"--param {key}") if key in settings.param else None
    if option not in _OPTIONS:
        return _unused(name, placeholders)
    if option == _option_named(settings.axis):
        return UsageError(f"--grid {name} is what each ramp raises.", "Take it out, or choose another --axis.")
    if option == "concurrency" and not AXES[settings.axis].length:
        return UsageError(f"--grid {name} is for a length axis.", "Take it out, or add --axis input-tokens.")
    return _given_too(name, as_flag(option)) if settings.given(option) else None


def _given_too(name: str, spelling: str) -> UsageError:
    return UsageError(f"--grid {name} cannot be combined with {spelling}.", "The grid sets it in each cell.")


def _unused(name: str, placeholders: list[str]) -> UsageError:
    flags = [as_flag(option).removeprefix("--") for option in _OPTIONS]
    hint = f"Write {{{name}}} in --server-cmd, or use one of: {', '.join(flags)}, param.KEY."
    if close := difflib.get_close_matches(name, [*placeholders, *flags], 1):
        hint = f"Did you mean {close[0]}? {hint}"
    return UsageError(f"--grid {name} would change nothing: it is no workload flag, and no command has it.", hint)
