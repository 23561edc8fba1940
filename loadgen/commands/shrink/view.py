"""The story of a failure that was cut down. Here a failure is the goal."""

from msgspec import UNSET

from loadgen.errors import SIGNAL_EXIT, Exit
from loadgen.model.run import Run
from loadgen.model.summary import Summary
from loadgen.report.command import CommandReport, Tile
from loadgen.report.commandline import REACH, flags, loadgen_line
from loadgen.repro.case import script_command
from loadgen.text import one_line
from loadgen.units import plural

_WHY_WIDTH = 600


class ShrinkReport(CommandReport):
    measures = False

    def exit_code(self, summary: Summary) -> int:
        if _has_reproducer(summary):
            return int(Exit.PASSED)
        if summary.signal and not summary.finding:
            return SIGNAL_EXIT + summary.signal
        return int(Exit.INCONCLUSIVE)

    def headline(self, summary: Summary) -> str:
        if not summary.finding:
            return super().headline(summary)
        if summary.confirmed is not False:
            return f"The failure {summary.finding}."
        why = summary.doubt.message if summary.doubt else "The run ended before repro.py had reproduced it."
        return f"The case is unconfirmed. {one_line(why, _WHY_WIDTH)} In trials, the failure {summary.finding}."

    def evidence(self, summary: Summary) -> list[str]:
        return [f"{plural(len(summary.trials), 'trial')} and {plural(summary.restarts, 'restart')}."]

    def next_command(self, summary: Summary, run: Run) -> str | None:
        if not summary.finding:
            return None
        if summary.confirmed is False:
            return loadgen_line("replay", summary.run_dir, summary.url, *flags(run, REACH))
        return script_command(f"{summary.run_dir}/repro.py", run)

    def tiles(self, summary: Summary) -> list[Tile]:
        if not (counts := summary.shrunk):
            return super().tiles(summary)
        return [
            ("requests needed", f"{counts.requests:,}"),
            ("reproduced", f"{counts.reproduced} of {counts.attempts}"),
        ]


def _has_reproducer(summary: Summary) -> bool:
    if summary.confirmed is UNSET:  # an earlier version's run, which never ran its script
        return bool(summary.shrunk and summary.shrunk.reproduced)
    return summary.confirmed
