"""--help without Python's types. A switch takes no value, and an argument's name says what it is."""

import sys
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup

from loadgen.cli.repeats import repeated_flags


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
