"""For a job summary or a bug report."""

import html
import re

from loadgen.model.summary import Summary
from loadgen.report import tables
from loadgen.report.catch import Entry, entries
from loadgen.report.cells import FEW_SAMPLES, result_text
from loadgen.report.facts import Fact, coverage_facts, facts
from loadgen.report.stories.story import Story
from loadgen.text import clip, one_line, printable

_WIDTH = 2000
_SHORTEST_FENCE = 3


def escaped(text: str) -> str:
    """Markdown that shows as itself, on one line: no markup, HTML, link or mention."""
    text = re.sub(r"[\\`*_\[\]|~#!$]", r"\\\g<0>", one_line(text, _WIDTH))
    return html.escape(text, quote=False).replace("@", "&#64;").replace("://", "&#58;//")


def fenced(text: str, language: str = "text") -> str:
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(_SHORTEST_FENCE, longest + 1)
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def as_markdown(summary: Summary, story: Story) -> str:
    shown = [tables.trials_table(summary, story), tables.outages_table(summary), tables.errors_table(summary)]
    if len(summary.kinds) > 1:
        shown.append(tables.kinds_table(summary))
    parts = [f"## {result_text(summary.verdict)}: {escaped(summary.message)}", _facts(summary, story)]
    parts += map(_entry, entries(summary))
    if covered := coverage_facts(summary):
        parts += ["### Coverage", as_list(covered)]
    parts += [as_table(table) for table in shown if table.rows]
    if summary.trials:
        parts.append(escaped(FEW_SAMPLES))
    if summary.next_command:
        parts += ["### Next", fenced(summary.next_command, "sh")]
    return "\n\n".join(parts) + "\n"


def _facts(summary: Summary, story: Story) -> str:
    target = Fact("Target", " ".join(filter(None, (summary.url, summary.model))))
    notes = [Fact("Note", text) for text in summary.warnings]
    return as_list([target, *facts(summary, story), *notes])


def as_list(shown: list[Fact]) -> str:
    return "\n".join(f"- **{label}:** {escaped(text)}" if label else f"  - {escaped(text)}" for label, text in shown)


def _entry(entry: Entry) -> str:
    parts = [f"### {entry.sort.capitalize()} {entry.id}: {escaped(entry.title)}"]
    parts.append("\n".join(f"- {escaped(detail)}" for detail in entry.details))
    if entry.said:
        parts.append(fenced(clip(entry.said, _WIDTH)))
    return "\n\n".join(parts)


def as_table(table: tables.Table) -> str:
    lines = [table.header, ["---"] * len(table.header)]
    lines += [list(map(escaped, row)) for row in table.rows[: tables.MOST_ROWS]]
    return f"### {table.title}\n\n" + "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
