"""Typer parameters from the groups of options, so that each flag is defined once."""

from inspect import Parameter
from typing import Annotated, Any, get_origin

import typer
from pydantic.fields import FieldInfo

from loadgen.settings.options import Groups, Spelling, as_flag, describe


def parameters(groups: Groups) -> list[Parameter]:
    return [_parameter(name, field, group.panel) for group in groups for name, field in group.model_fields.items()]


def _parameter(name: str, field: FieldInfo, panel: str) -> Parameter:
    spelling = Spelling.of(field)
    names = [spelling.alias] if spelling.alias else []
    if spelling.negatable:
        names.append(f"{as_flag(name)}/{as_flag(f'no_{name}')}")
    else:
        names.append(as_flag(name))
    declared: Any = names
    option = typer.Option(
        *declared, help=describe(field), metavar=spelling.metavar, show_default=False, rich_help_panel=panel
    )
    kind = _kind(field, spelling)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option])


def _kind(field: FieldInfo, spelling: Spelling) -> Any:
    """Values pass as text: `settings` parses them, and words the errors, for the Python API too."""
    if not spelling.metavar:
        return bool
    return list[str] if get_origin(field.annotation) in (list, dict) else str
