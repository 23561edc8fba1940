"""Builds a soak's document."""

from loadgen.commands.soak.summary import SoakSummarizer
from loadgen.model.summary import Summary
from loadgen.report.command import CommandReport
from loadgen.report.document import Tile


class SoakReport(CommandReport):
    """Shows a soak as a plain load, with the server's availability."""

    summarizer = SoakSummarizer()

    def tiles(self, summary: Summary) -> list[Tile]:
        available = [Tile("available", f"{summary.availability:.1%}")] if summary.availability is not None else []
        return [*available, *super().tiles(summary)]
