"""--help without Python's types. A switch takes no value, and an argument's name says what it is."""

import sys
from collections import defaultdict
from copy import copy
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from loadgen.text import one_line

# Flags that take one value and were given several. The parser keeps the last without a word.


_KEYED = {"param": "=", "header": ":"}  # these may be repeated, but hold one value for each key


def repeated_flags(command: TyperCommand, context: Any, words: list[str]) -> list[str]:
    """A notice for each. None shows a value, which could be a secret."""
    collecting = copy(command)
    collecting.params = [_collecting(parameter) for parameter in command.params]
    given, _, _ = collecting.make_parser(context).parse_args(list(words))
    names = []
    for option in command.params:
        if not isinstance(option, TyperOption):
            continue
        flag = max(option.opts, key=len)
        values = given.get(option.name or "") or []
        if option.name in _KEYED:
            names += [f"{flag} {key}" for key in _repeated_keys(values, _KEYED[option.name])]
        elif not option.multiple and len(set(values)) > 1:
            names.append(flag)
    return [given_twice(name) for name in names]


def _collecting(parameter: Any) -> Any:
    twin = copy(parameter)
    twin.multiple = isinstance(parameter, TyperOption)
    return twin


def _repeated_keys(pairs: list[str], sign: str) -> list[str]:
    values = defaultdict(set)
    for pair in pairs:
        key, _, value = pair.partition(sign)
        is_header = sign == _KEYED["header"]
        values[key.lower() if is_header else key].add(value.strip())
    return [key for key, seen in values.items() if len(seen) > 1]


# --help without Python's types. A switch takes no value, and an argument's name says what it is.


def _untyped(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if isinstance(parameter, TyperArgument) or not parameter.metavar:
            vars(parameter)["display_type_rich"] = lambda ctx: None
    return parameters


class PlainCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = list(args)
        rest = super().parse_args(ctx, args)
        self.tell(ctx, repeated_flags(self, ctx, words))
        return rest

    def tell(self, ctx: Any, notices: list[str]) -> None:
        for notice in notices:
            print(f"Note: {notice}", file=sys.stderr)

    def get_params(self, ctx: Any) -> list[Any]:
        return _untyped(super().get_params(ctx))


class PlainGroup(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _untyped(super().get_params(ctx))


def given_twice(flag: str) -> str:
    return f"{one_line(flag)} was given more than once, with different values. Only the last is used."
