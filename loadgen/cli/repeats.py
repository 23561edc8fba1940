"""Flags that take one value and were given several. The parser keeps the last without a word."""

from collections import defaultdict
from copy import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from loadgen.report.words.usage import given_twice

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
