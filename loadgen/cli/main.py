"""The entry point. Whatever goes wrong in here, exit code 1 is kept for a server that failed."""

import os
import sys
import traceback
from typing import Annotated

import typer

from loadgen.cli import simulate
from loadgen.cli.streams import protect_streams
from loadgen.errors import Exit, LoadgenError
from loadgen.text import printable
from loadgen.version import __version__


def _version(asked: bool) -> None:
    if asked:
        print(f"loadgen {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find where an LLM inference server breaks, why, and how to make it break again.

    Exit codes: 0 passed, 1 the server failed, 2 wrong usage, 3 inconclusive, 130/143 interrupted.
    """


def build_app(wanted: str | None = None) -> typer.Typer:
    """Builds only the `wanted` command's flags: the simulator is restarted often, and must start fast."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    app.command()(simulate.demo)
    if wanted != "sim":
        from loadgen.cli import inspection, load

        for name in [wanted] if wanted and wanted in load.HELP else load.HELP:
            app.command(name, help=load.HELP[name])(load.command(name))
        for command in (inspection.report, inspection.compare, inspection.profiles):
            app.command()(command)
    app.command()(simulate.sim)
    return app


def main() -> None:
    protect_streams()
    try:
        build_app(next(iter(sys.argv[1:]), None))(prog_name="loadgen")
    except LoadgenError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if os.environ.get("LOADGEN_DEBUG"):
            traceback.print_exc()
        print(f"Error: a bug in loadgen: {printable(repr(error)[:500])}", file=sys.stderr)
        print("Please report it. LOADGEN_DEBUG=1 shows where it happened.", file=sys.stderr)
        sys.exit(Exit.INCONCLUSIVE)
