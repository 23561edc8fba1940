"""The live view for a terminal."""

from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from loadgen.report.command import CommandReport
from loadgen.report.progress import Lines
from loadgen.store.state import RunState
from loadgen.text import one_line
from loadgen.units import show_duration

_BAR = 16
_RECENT_S = 30  # an error that has stopped coming leaves the view
_ERRORS_SHOWN = 3


class LiveView(Lines):
    """Keeps a progress bar and the current errors below the rows of the finished trials."""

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

    def refresh(self, state: RunState, command_report: CommandReport, now_s: float, in_flight: int) -> None:
        text, share_done = self.status(state, now_s, in_flight)
        overall = command_report.live_status(state, now_s)
        self.print_finished(overall)
        bar = self._bar(overall.share_done if overall else share_done)
        lines = [Text.assemble((bar, "cyan"), f" {show_duration(max(1, round(now_s)))}  {text}")]
        if overall:
            lines.append(Text(f"  {overall.text}"))
            lines += [Text(f"  {work}", "red") for work in overall.in_progress[-_ERRORS_SHOWN:]]
        recent = [group for group in state.groups.errors() if now_s - group.last_s < _RECENT_S]
        for group in recent[:_ERRORS_SHOWN]:
            lines.append(Text(f"  {group.count:,} × {group.outcome}: {one_line(group.example or '')}", "red"))
        for line in lines:
            line.no_wrap = True
            line.overflow = "ellipsis"
        self._live.start()
        self._live.update(Group(*lines), refresh=True)

    def _bar(self, done: float | None) -> str:
        self._frame += 1
        if done is None:
            return ("─" * (self._frame % _BAR) + "━").ljust(_BAR, "─")
        return ("━" * round(done * _BAR)).ljust(_BAR, "─")

    def close(self) -> None:
        self._live.stop()
