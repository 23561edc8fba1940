"""The commands that send load."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from loadgen.cli import flags, output

Url = Annotated[str, typer.Argument(metavar="URL", help="The server: localhost:8000, or any URL from a curl line.")]
Source = Annotated[
    str, typer.Argument(metavar="SOURCE", help="An incident's or a run's folder; for replay, a trace too.")
]
AsJson = Annotated[
    bool, typer.Option("--json", help="The summary on stdout, and nothing else.", rich_help_panel="Output")
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Only the verdict.", rich_help_panel="Output")]

HELP = {
    "ramp": "Raise concurrency until the server fails, then find the exact level.",
    "run": "Send one load: -c N in flight or --rate R, for -n N requests or --duration T.",
    "soak": "Hold a load for hours (one by default), and watch for failures and decay.",
    "replay": "Send an incident, a run or a trace again, on its own timing.",
    "shrink": "Cut an incident down to the fewest, smallest requests that still fail.",
}


def command(name: str) -> Callable[..., None]:
    def call(*, source: Source = "", url: Url, as_json: AsJson = False, quiet: Quiet = False, **options: Any) -> None:
        given = {key: value for key, value in options.items() if value != []}
        raise typer.Exit(output.execute(name, url, given, source or None, as_json, quiet)["exit_code"])

    # Typer reads a command's flags from its signature.
    source, url, *common, _ = inspect.signature(call).parameters.values()
    arguments = [source.replace(default=source.empty), url] if name in ("replay", "shrink") else [url]
    parameters = [*arguments, *flags.parameters(name), *common]
    vars(call)["__signature__"] = inspect.Signature(parameters)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call
