"""Draws the README's pictures again from a real hunt on the simulator: make screenshots"""

import io
import os
import pty
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from tests.real.browser import open_page

DOCS = Path(__file__).resolve().parent
COLUMNS = 112
FRAME = """<meta charset="utf-8">
<pre style="margin: 0; padding: 16px; font: 13px/1.4 monospace; color: {foreground}; background: {background}">
{code}</pre>"""
HUNT = """loadgen hunt localhost:8000 --duration 90s --seed 1 --out runs/hunt --server-cmd 'loadgen sim \\
    --fault cancel=5:exit --fault mixed=top_k:dead \\
    --fault beside=response_format,without=response_format:garbage'"""


def on_a_terminal(command: str) -> str:
    """What stays on the screen. The live view erases its own lines, so those are left out."""
    chunks = []
    os.environ.update(COLUMNS=str(COLUMNS), TERM="xterm", PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")

    def keep(descriptor: int) -> bytes:
        chunks.append(os.read(descriptor, 1 << 16))
        return chunks[-1]

    pty.spawn(["sh", "-c", command], keep)
    lines: list[str] = []
    for line in b"".join(chunks).decode().split("\r\n"):
        del lines[len(lines) - line.count("\x1b[1A") :]
        lines.append(line.rpartition("\x1b[2K")[2])
    return "\n".join(lines).strip()


with TemporaryDirectory() as folder, chdir(folder):
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    console.print(Text.from_ansi(f"$ {HUNT}\n{on_a_terminal(HUNT)}"))
    console.save_html("terminal.html", theme=MONOKAI, inline_styles=True, code_format=FRAME)
    with open_page("terminal.html", width=925) as (page, _):
        page.locator("pre").screenshot(path=DOCS / "terminal.png")
    with open_page("runs/hunt/report.html", width=1100, height=1165) as (page, _):
        page.screenshot(path=DOCS / "report.png")
