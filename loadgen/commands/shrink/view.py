"""Builds a shrink's document: the smallest requests that reproduce the failure."""

from collections.abc import Iterable
from functools import partial

from loadgen.commands.shrink.summary import ShrinkSummarizer
from loadgen.model.summary import Summary
from loadgen.report import facts, tables
from loadgen.report.command import CommandReport, closing_sections, errors_section, incident_section, table_section
from loadgen.report.document import Badge, Detail, Fact, PageSection, Section, Tile
from loadgen.store.state import RunState

_TRIALS_CAPTION = "Each trial sent a smaller version of the requests, to see whether the server still failed."


class ShrinkReport(CommandReport):
    """Shows the smallest case. It leaves out timings, because its trials are steps of a search."""

    summarizer = ShrinkSummarizer()

    def badge(self, summary: Summary) -> Badge:
        if not summary.finding:
            return super().badge(summary)
        return Badge("reproduced" if summary.has_reproducer else "unconfirmed", summary.verdict)

    def tiles(self, summary: Summary) -> list[Tile]:
        if not (counts := summary.shrunk):
            return super().tiles(summary)
        return [
            Tile("requests needed", f"{counts.requests:,}"),
            Tile("attempts reproduced it", f"{counts.reproduced} of {counts.attempts}"),
        ]

    def facts(self, state: RunState, summary: Summary) -> Iterable[Fact]:
        return facts.failure_facts(summary)

    def sections(self, state: RunState, summary: Summary) -> list[Section | PageSection]:
        title = "The smallest case" if summary.has_reproducer else "At the moment of failure"
        return [
            partial(incident_section, state, summary, title),
            errors_section(summary),
            table_section(tables.trials_table(summary.trials), Detail.MARKDOWN, _TRIALS_CAPTION, folded=True),
            *closing_sections(state, summary),
        ]

    def repeat_command(self, state: RunState, summary: Summary) -> Fact:
        if summary.has_reproducer and summary.next_command:
            return Fact("Reproduce", summary.next_command, "command")
        return super().repeat_command(state, summary)
