"""Adjusts Typer's commands: --help shows no Python types, and a flag that is given twice gets a notice."""

import sys
from collections import defaultdict
from copy import copy
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from loadgen.text import one_line

# These flags may be repeated, but hold one value for each key. This character ends the key.
_KEY_SEPARATORS = {"param": "=", "header": ":"}


class PlainCommand(TyperCommand):
    """A command that shows no Python types in its help, and warns of flags that are given twice."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = list(args)  # the parser empties `args`
        rest = super().parse_args(ctx, args)
        self.show_notices(ctx, [_given_twice(flag) for flag in _repeated_flags(self, ctx, words)])
        return rest

    def show_notices(self, ctx: Any, notices: list[str]) -> None:
        for notice in notices:
            print(f"Note: {notice}", file=sys.stderr)

    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))


class PlainGroup(TyperGroup):
    """The top-level command, which shows no Python types in its help either."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))


def _without_types(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if isinstance(parameter, TyperArgument) or not parameter.metavar:
            vars(parameter)["display_type_rich"] = lambda ctx: None
    return parameters


def _given_twice(flag: str) -> str:
    """The notice shows neither value, because a value may be a secret."""
    return f"{one_line(flag)} was given more than once, with different values. Only the last is used."


def _repeated_flags(command: TyperCommand, context: Any, words: list[str]) -> list[str]:
    """Return the flags that take one value and were given several. The parser silently keeps the last."""
    collecting = copy(command)
    collecting.params = [_as_repeatable(parameter) for parameter in command.params]
    given, _, _ = collecting.make_parser(context).parse_args(list(words))
    names = []
    for option in command.params:
        if not isinstance(option, TyperOption):
            continue
        flag = max(option.opts, key=len)
        values = given.get(option.name or "") or []
        if option.name in _KEY_SEPARATORS:
            names += [f"{flag} {key}" for key in _repeated_keys(values, _KEY_SEPARATORS[option.name])]
        elif not option.multiple and len(set(values)) > 1:
            names.append(flag)
    return names


def _as_repeatable(parameter: Any) -> Any:
    repeatable = copy(parameter)
    repeatable.multiple = isinstance(parameter, TyperOption)
    return repeatable


def _repeated_keys(pairs: list[str], separator: str) -> list[str]:
    is_header = separator == _KEY_SEPARATORS["header"]
    values = defaultdict(set)
    for pair in pairs:
        key, _, value = pair.partition(separator)
        values[key.lower() if is_header else key].add(value.strip())
    return [key for key, seen in values.items() if len(seen) > 1]
