"""Runs the examples in the docs again, and puts their output into the pages: python -m docs.outputs [PAGE...]

An example is a `console` block. Its `$ ` lines are run by one shell in an empty folder, and all its other lines are
replaced by what they print on stdout. The examples start the simulator on port 8000, which must be free.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

DOCS = Path(__file__).resolve().parent
EXAMPLE = re.compile(r"(?ms)^```console\n(.*?)^```$")
NEXT_COMMAND = "\0"


def with_output(example: str) -> str:
    commands = re.findall(r"(?m)^\$ (.*)", example)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "NO_COLOR": "1"}
    script = "\nprintf '\\0'\n".join(commands)
    with TemporaryDirectory() as folder:
        done = subprocess.run(["sh", "-c", script], cwd=folder, env=environment, capture_output=True, text=True)
    if error := re.search(r"(?m)^(Error|Usage):.*", done.stderr):
        sys.exit(f"This example does not run: {error[0]}\n{example}")
    lines = []
    for command, output in zip(commands, done.stdout.split(NEXT_COMMAND), strict=True):
        lines += [f"$ {command}", *output.strip("\n").splitlines()]
    return "\n".join(["```console", *map(str.rstrip, lines), "```"])


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:] or sorted(DOCS.glob("*.md"))):
        page.write_text(EXAMPLE.sub(lambda found: with_output(found[1]), page.read_text()))
