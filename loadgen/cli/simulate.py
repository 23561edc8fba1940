"""`loadgen sim` and `loadgen demo`."""

import shlex
import socket
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from loadgen.errors import Inconclusive, UsageError
from loadgen.sim.bugs import HELP, parse_bug

_DEMO_BUDGET = 24_000
_DEMO_PROMPT = 2_000


def sim(
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="0 picks a free one.")] = 8000,
    fault: Annotated[list[str] | None, typer.Option(metavar="TRIGGER:EFFECT", help=HELP)] = None,
    context_window: Annotated[int, typer.Option(min=32, metavar="N", help="Longer requests are refused.")] = 8192,
    ttft_ms: Annotated[float, typer.Option(min=0, metavar="MS", help="The wait for a first token, when idle.")] = 20,
    prefill_ms: Annotated[
        float, typer.Option(min=0, metavar="MS", help="Added to that for every 1,000 uncached prompt tokens.")
    ] = 10,
    tpot_ms: Annotated[float, typer.Option(min=0, metavar="MS", help="The time for each token, when idle.")] = 2,
    batch: Annotated[
        int, typer.Option(min=1, metavar="N", help="This many in flight make everything twice as slow.")
    ] = 32,
    barrier: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="Keep a burst together: hold answers until every open connection has sent its request, "
            "but no longer than this.",
        ),
    ] = None,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", help="Demand this bearer token.")] = None,
    log: Annotated[Path | None, typer.Option(metavar="FILE", help="Append each request that arrives, as JSON.")] = None,
    lifetime: Annotated[float | None, typer.Option(metavar="SECONDS", help="Exit after this long.")] = None,
) -> None:
    """Serve a simulated model on 127.0.0.1, over the OpenAI and Triton APIs."""
    from loadgen.sim.config import Config
    from loadgen.sim.serve import serve

    try:
        bugs = [parse_bug(text) for text in fault or ()]
    except ValueError as error:
        raise UsageError(f"--fault: {error}.", HELP) from None
    config = Config(
        bugs=bugs,
        window=context_window,
        ttft_ms=ttft_ms,
        prefill_ms=prefill_ms,
        tpot_ms=tpot_ms,
        batch=batch,
        barrier_s=barrier,
        api_key=api_key,
        log=log,
    )
    try:
        serve(port, config, lifetime)
    except OSError as error:
        raise UsageError(f"Cannot serve on port {port}: {error.strerror}.", "Choose another --port or --log.") from None


def demo(
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Default: a dated folder under runs/.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The ramp's summary on stdout, and nothing else.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Only the verdicts.")] = False,
) -> None:
    """The whole story on the built-in simulator: find a planted crash, then shrink it to a reproducer."""
    from loadgen.cli import output
    from loadgen.results import journal

    def say(text: str) -> None:
        if not quiet:
            print(text, file=sys.stderr)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    folder, url = journal.new_folder(out, "demo"), f"127.0.0.1:{port}"
    fault = f"tokens={_DEMO_BUDGET}:exit"
    command = shlex.join([sys.executable, "-P", "-m", "loadgen", "sim", "--port", str(port), "--fault", fault])
    shared = {"server_cmd": command, "api_key": ""}
    say(f"The simulator aborts above {_DEMO_BUDGET:,} prompt tokens in flight. loadgen has not been told that.\n")
    say(f"1. Find the level: loadgen ramp, with prompts of {_DEMO_PROMPT:,} tokens\n")
    options = {"input_tokens": _DEMO_PROMPT, "output_tokens": 16, "out": str(folder)}
    result = ramp = output.execute("ramp", url, shared | options, as_json=as_json, quiet=quiet)
    if ramp["verdict"] == "failed" and not ramp["signal"]:
        say("\n2. Find the smallest case: loadgen shrink\n")
        options = {"out": str(folder / "shrunk")}
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            result = output.execute("shrink", url, shared | options, folder, quiet=quiet)
    if result["signal"]:
        raise typer.Exit(128 + result["signal"])
    if not result.get("finding"):
        raise Inconclusive("The demo did not find its planted crash.", f"Please report it, with {folder}.")
    say(f"\nFor the bug report: {folder}/shrunk/issue.md and repro.py. To run repro.py, start the simulator again:")
    say(f"  loadgen sim --port {port} --fault {fault}")
