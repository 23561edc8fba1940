"""The live view for a terminal: finished rows scroll above a progress bar and the current errors."""

from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from loadgen.report.progress import Lines
from loadgen.results.fold import Fold
from loadgen.text import one_line
from loadgen.units import show_duration

_BAR = 16
_RECENT_S = 30


class LiveView(Lines):
    def __init__(self, out: TextIO) -> None:
        super().__init__(out)
        self._console = Console(file=out, highlight=False)
        # No refresh thread: it would compete with the event loop for the interpreter.
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self._frame = 0

    def write(self, text: str, style: str = "") -> None:
        self._console.print(Text(text, style))

    def refresh(self, fold: Fold, now_s: float, in_flight: int) -> None:
        text, done = self.status(fold, now_s, in_flight)
        self._frame += 1
        if done is None:
            bar = ("─" * (self._frame % _BAR) + "━").ljust(_BAR, "─")
        else:
            bar = ("━" * round(done * _BAR)).ljust(_BAR, "─")
        lines = [Text.assemble((bar, "cyan"), f" {show_duration(max(1, round(now_s)))}  {text}")]
        recent = [row for row in fold.errors.rows() if now_s - row["last_s"] < _RECENT_S]
        lines += [
            Text(f"  {row['count']:,} × {row['outcome']}: {one_line(row['example'] or '')}", "red")
            for row in recent[:3]
        ]
        for line in lines:
            line.no_wrap, line.overflow = True, "ellipsis"
        self._live.start()
        self._live.update(Group(*lines), refresh=True)

    def close(self) -> None:
        self._live.stop()
