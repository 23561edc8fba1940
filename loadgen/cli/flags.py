"""Typer parameters from the fields of `settings`, so that each flag is defined once."""

from inspect import Parameter
from typing import Annotated, Any, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from loadgen import settings
from loadgen.units import show_duration

_PANELS = {"Requests": "Workload", "Extent": "Load", "Resume": "Output", "Scale": "Load"}
_NEGATABLE = ("stream", "check_content")


def _default(name: str, field: FieldInfo) -> str:
    value = field.default
    if value is None or isinstance(value, bool | list | dict):
        return ""
    if isinstance(value, float):
        value = show_duration(value) if name.endswith("timeout") else f"{value:g}"
    return f" Default: {value}."


def _parameter(name: str, field: FieldInfo, panel: str) -> Parameter:
    extra: Any = field.json_schema_extra
    flag = settings.as_flag(name)
    # Values pass as text: `settings` parses them, and words the errors, for the Python API too.
    kind: Any = str
    if bool in (field.annotation, *get_args(field.annotation)):
        kind, flag = bool, f"{flag}/--no-{flag[2:]}" if name in _NEGATABLE else flag
    elif get_origin(field.annotation) in (list, dict):
        kind = list[str]
    text = f"{field.description}{_default(name, field)}"
    option = typer.Option(
        *extra["aliases"], flag, help=text, metavar=extra["metavar"] or None, show_default=False, rich_help_panel=panel
    )
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option])


def parameters(command: str) -> list[Parameter]:
    return [
        _parameter(name, field, _PANELS.get(group.__name__, group.__name__))
        for group in settings.COMMANDS[command]
        for name, field in group.model_fields.items()
    ]
