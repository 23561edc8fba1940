"""--help without Python's types. A switch takes no value, and an argument's name says what it is."""

from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup


def _untyped(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if isinstance(parameter, TyperArgument) or not parameter.metavar:
            vars(parameter)["display_type_rich"] = lambda ctx: None
    return parameters


class PlainCommand(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _untyped(super().get_params(ctx))


class PlainGroup(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _untyped(super().get_params(ctx))
