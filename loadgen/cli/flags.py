"""Typer parameters from the groups of options, so that each flag is defined once."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Annotated, Any, get_origin

import typer
from pydantic.fields import FieldInfo

from loadgen.cli.help import PlainCommand
from loadgen.config.options import Groups, Spelling, as_flag, describe
from loadgen.model.summary import Summary
from loadgen.model.sweep import SweepSummary

# Typer parameters from the groups of options, so that each flag is defined once.


def typer_parameters(groups: Groups) -> list[Parameter]:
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


# The commands that send load.


_NOTICES = "loadgen.notices"
# From the URL, the options, the source, --json, --quiet and the notices so far.
Perform = Callable[[str, Mapping[str, object], object, bool, bool, Sequence[str]], Summary | SweepSummary]
Url = Annotated[str, typer.Argument(metavar="URL", help="The server: localhost:8000, or any URL from a curl line.")]
Source = Annotated[
    str, typer.Argument(metavar="SOURCE", help="An incident's or a run's folder; for replay, a trace too.")
]
AsJson = Annotated[
    bool, typer.Option("--json", help="The summary on stdout, and nothing else.", rich_help_panel="Output")
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Only the verdict.", rich_help_panel="Output")]


class LoadCommand(PlainCommand):
    def tell(self, ctx: Any, notices: list[str]) -> None:
        """The run keeps them among its warnings, and shows them unless it is quiet."""
        ctx.meta[_NOTICES] = notices
        if ctx.params["quiet"]:
            super().tell(ctx, notices)


def as_function(groups: Groups, perform: Perform, takes_source: bool = False) -> Callable[..., None]:
    def call(
        *,
        context: typer.Context,
        source: Source = "",
        url: Url,
        as_json: AsJson = False,
        quiet: Quiet = False,
        **options: Any,
    ) -> None:
        given = {name: value for name, value in options.items() if value != []}
        summary = perform(url, given, source or None, as_json, quiet, context.meta[_NOTICES])
        raise typer.Exit(summary.exit_code)

    # Typer reads a command's flags from its signature.
    context, source, url, *common, _ = inspect.signature(call).parameters.values()
    arguments = [source.replace(default=source.empty), url] if takes_source else [url]
    parameters = [context, *arguments, *typer_parameters(groups), *common]
    vars(call)["__signature__"] = inspect.Signature(parameters)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call
