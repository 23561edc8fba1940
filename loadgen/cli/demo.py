"""`loadgen demo`"""

import shlex
import socket
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from loadgen.cli import output
from loadgen.commands.hunt.command import HUNT
from loadgen.commands.ramp.command import RAMP
from loadgen.commands.shrink.command import SHRINK
from loadgen.errors import SIGNAL_EXIT, Inconclusive
from loadgen.model.summary import Summary
from loadgen.store.folder import new_folder

DEMO_SECOND_STEP = "\n2. Find the smallest case: loadgen shrink\n"
DEMO_THIRD_STEP = "\n3. Find bugs untold: loadgen hunt, with eight of its features, on a server with three bugs\n"

# It fails at 13, which no doubling lands on.
_BUDGET = 24_000
_PROMPT = 2_000
_ANSWER = 16
# One adds up, one needs a mixed batch, and one only spoils answers. The server is fast, so that the hunt is short.
_HIDDEN = "--ttft-ms 5 --tpot-ms 1 --fault cancel=5:exit --fault mixed=top_k:error --fault param=n,in-flight=1:choices"
_FEATURES = "burst,cancel,choices,logprobs,long-prompt,sampling,schema,shared-prefix"
_HUNT = {"duration": "20s", "seed": 1, "only": _FEATURES}


def demo(
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Default: a dated folder under runs/.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The ramp's summary on stdout, and nothing else.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Only the verdicts.")] = False,
) -> None:
    """The whole story on the built-in simulator: find a planted crash, shrink it, then hunt for other bugs."""

    def say(text: str) -> None:
        if not quiet:
            print(text, file=sys.stderr)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"127.0.0.1:{port}"
    folder = new_folder(out, "demo")
    simulator = f"sim --port {port} --fault tokens={_BUDGET}:exit"
    server = _managed(simulator)
    say(demo_opening(_BUDGET, _PROMPT))
    lengths = {"input_tokens": _PROMPT, "output_tokens": _ANSWER}
    result = output.perform(RAMP, url, {**server, **lengths, "out": folder}, as_json=as_json, quiet=quiet)
    _go_on_if(result.verdict == "failed", result, folder)
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        say(DEMO_SECOND_STEP)
        result = output.perform(SHRINK, url, {**server, "out": folder / "shrunk"}, folder, quiet=quiet)
        _go_on_if(result.has_reproducer, result, folder)

        say(DEMO_THIRD_STEP)
        hidden = f"sim --port {port} {_HIDDEN}"
        result = output.perform(HUNT, url, {**_managed(hidden), **_HUNT, "out": folder / "hunt"}, quiet=quiet)
        _go_on_if(result.verdict == "failed", result, folder)
    say(demo_closing({folder / "shrunk": simulator, folder / "hunt/findings/*": hidden}))


def _managed(simulator: str) -> dict[str, str]:
    return {"server_cmd": f"{shlex.quote(sys.executable)} -P -m loadgen {simulator}", "api_key": ""}


def _go_on_if(worked: bool, result: Summary, folder: Path) -> None:
    if result.signal:
        raise typer.Exit(SIGNAL_EXIT + result.signal)
    if not worked:
        raise demo_failed(folder)


def demo_opening(budget: int, prompt: int) -> str:
    return (
        f"The simulator aborts above {budget:,} prompt tokens in flight. loadgen has not been told that.\n\n"
        f"1. Find the level: loadgen ramp, with prompts of {prompt:,} tokens\n"
    )


def demo_closing(simulators: dict[Path, str]) -> str:
    lines = [f"  {folder}/repro.py:\n    loadgen {simulator}" for folder, simulator in simulators.items()]
    return "\n".join(["\nEach repro.py has an issue.md beside it. To run one, start its simulator again.", *lines])


def demo_failed(folder: Path) -> Inconclusive:
    return Inconclusive("The demo did not find its planted crash.", f"Please report it, with {folder}.")
