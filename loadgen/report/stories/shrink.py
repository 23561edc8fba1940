"""The story of a failure that was cut down. Here a failure is the goal."""

import shlex

from loadgen.errors import SIGNAL_EXIT, Exit
from loadgen.model.run import Run
from loadgen.model.summary import Summary
from loadgen.report.stories.story import Story, Tile
from loadgen.units import plural


class ShrinkStory(Story):
    measures = False

    def exit_code(self, summary: Summary) -> int:
        if summary.shrunk and summary.shrunk.reproduced:
            return int(Exit.PASSED)
        if summary.signal:
            return SIGNAL_EXIT + summary.signal
        return int(Exit.INCONCLUSIVE)

    def headline(self, summary: Summary) -> str:
        if summary.finding:
            return f"The failure {summary.finding}."
        return super().headline(summary)

    def evidence(self, summary: Summary) -> list[str]:
        return [f"{plural(len(summary.trials), 'trial')} and {plural(summary.restarts, 'restart')}."]

    def next_command(self, summary: Summary, run: Run) -> str | None:
        if summary.finding:
            return shlex.join(["python", f"{summary.run_dir}/repro.py", summary.url])
        return None

    def tiles(self, summary: Summary) -> list[Tile]:
        if not (counts := summary.shrunk):
            return super().tiles(summary)
        return [
            ("requests needed", f"{counts.requests:,}"),
            ("reproduced", f"{counts.reproduced} of {counts.attempts}"),
        ]
