"""`loadgen demo`"""

import shlex
import socket
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from loadgen.cli import output
from loadgen.commands.ramp import RAMP
from loadgen.commands.shrink import SHRINK
from loadgen.errors import SIGNAL_EXIT
from loadgen.report.words import activity
from loadgen.store.folder import new_folder

# It fails at 13, which no doubling lands on.
_BUDGET = 24_000
_PROMPT = 2_000
_ANSWER = 16


def demo(
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Default: a dated folder under runs/.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The ramp's summary on stdout, and nothing else.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Only the verdicts.")] = False,
) -> None:
    """The whole story on the built-in simulator: find a planted crash, then shrink it to a reproducer."""

    def say(text: str) -> None:
        if not quiet:
            print(text, file=sys.stderr)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"127.0.0.1:{port}"
    folder = new_folder(out, "demo")
    simulator = f"sim --port {port} --fault tokens={_BUDGET}:exit"
    server = {"server_cmd": f"{shlex.quote(sys.executable)} -P -m loadgen {simulator}", "api_key": ""}
    say(activity.demo_opening(_BUDGET, _PROMPT))
    lengths = {"input_tokens": _PROMPT, "output_tokens": _ANSWER}
    result = output.perform(RAMP, url, {**server, **lengths, "out": folder}, as_json=as_json, quiet=quiet)
    if result.verdict == "failed" and not result.signal:
        say(activity.DEMO_SECOND_STEP)
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            result = output.perform(SHRINK, url, {**server, "out": folder / "shrunk"}, folder, quiet=quiet)
    if result.signal:
        raise typer.Exit(SIGNAL_EXIT + result.signal)
    if not result.has_reproducer:
        raise activity.demo_failed(folder)
    say(activity.demo_closing(folder / "shrunk", simulator))
