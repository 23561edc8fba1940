"""JUnit XML: a case for the verdict, for each trial that is a test in itself, and for each of a hunt's catch."""

import csv
import html
import io
import re
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from loadgen.model.hunt import HuntFinding, KnownFinding, Unconfirmed
from loadgen.model.record import FAILURES
from loadgen.model.summary import DECIDED, Figures, Summary, TrialSummary, Verdict
from loadgen.report import tables
from loadgen.report.cells import FEW_SAMPLES, not_ok, result_text, trial_name
from loadgen.report.command import CommandReport
from loadgen.report.facts import Fact, coverage_facts, facts
from loadgen.report.hunt import FindingEntry, Weight, entries
from loadgen.store.stats import MEASURES
from loadgen.text import clip, one_line, printable

# CSV, with a row for each trial, or for each of a hunt's catch.


_WIDTH = 2000
_PLAIN = (
    *("trial", "phase", "concurrency", "rate", "verdict", "requests", "failures", "peak_in_flight"),
    *("input_tokens", "output_tokens", "requests_per_s", "output_tokens_per_s", "goodput_per_s"),
)
_OUTCOMES = ("ok", "cancelled", *sorted(FAILURES), "client_error")
_TIMINGS = [(measure, name) for measure in MEASURES for name in Figures.__struct_fields__]
_HEADER = [*_PLAIN, *_OUTCOMES, *(f"{measure}_{name}" for measure, name in _TIMINGS), "model", "error", "level"]
_CATCH_HEADER = [
    *("sort", "id", "title", "status", "why", "outcome", "check", "features", "needs"),
    *("requests", "attempts", "reproduced", "seen", "found_s", "folder", "message"),
]


def as_csv(summary: Summary) -> str:
    if summary.coverage and (summary.totals.requests or entries(summary)):
        return written(_CATCH_HEADER, _catch_rows(summary))
    rows = [_row(trial) for trial in summary.trials]
    if not rows:
        rows.append({"phase": "preflight", "verdict": summary.verdict, **dict.fromkeys(_OUTCOMES, 0)})
    for row in rows:
        row["model"] = summary.model
        if summary.failure and row["verdict"] == "failed" and not row.get("error"):
            row["error"] = summary.failure.message
    return written(_HEADER, rows)


def written(header: list[str], rows: list[dict[str, object]]) -> str:
    out = io.StringIO()
    writer = csv.DictWriter(out, header, lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return out.getvalue()


def _catch_rows(summary: Summary) -> list[dict[str, object]]:
    return [
        *(_catch_row("finding", finding) for finding in summary.findings or ()),
        *(_catch_row("unconfirmed", suspect) for suspect in summary.unconfirmed or ()),
        *(_catch_row("known", known) for known in summary.known or ()),
    ]


def _catch_row(sort: str, caught: HuntFinding | Unconfirmed | KnownFinding) -> dict[str, object]:
    row = {name: getattr(caught, name, None) for name in _CATCH_HEADER}
    return row | {"sort": sort, "features": " ".join(row["features"] or ())}


def _row(trial: TrialSummary) -> dict[str, object]:
    row = {name: getattr(trial, name) for name in (*_PLAIN, "error", "level")}
    row |= {outcome: trial.outcomes.get(outcome, 0) for outcome in _OUTCOMES}
    return row | {f"{measure}_{name}": getattr(getattr(trial, measure), name, None) for measure, name in _TIMINGS}


def _cell(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula."""
    if not isinstance(value, str):
        return value
    # With semicolons as its separator it also splits a cell there, quoted or not.
    return re.sub(r"(^|;\s*)(?=[=+\-@])", r"\1'", one_line(value, _WIDTH))


# JUnit XML: a case for the verdict, for each trial that is a test in itself, and for each of a hunt's catch.


_MESSAGE_WIDTH = 1000
_Result = Verdict | Literal["skipped"]
_RESULTS: dict[Weight, _Result] = {"fails": "failed", "excused": "skipped", "fine": "passed"}
_TAGS = {"failed": "failure", "skipped": "skipped"}  # any other that did not pass is an error


class JunitCase(NamedTuple):
    name: str
    verdict: _Result
    seconds: float
    message: str
    details: str


def as_junit(summary: Summary, command_report: CommandReport) -> bytes:
    shown = coverage_facts(summary) + facts(summary, command_report)
    details = "\n".join(f"{label}: {text}" if label else f"  {text}" for label, text in shown)
    cases = [JunitCase("verdict", summary.verdict, summary.duration_s, summary.message, details)]
    if command_report.tests_each_trial:
        cases += [_trial_case(trial) for trial in summary.trials if trial.verdict in DECIDED]
    cases += map(_catch_case, entries(summary))
    return as_suite(summary.command, summary.duration_s, cases)


def as_suite(command: str, seconds: float, cases: list[JunitCase]) -> bytes:
    name = f"loadgen.{command}"
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        tests=str(len(cases)),
        failures=str(sum(case.verdict == "failed" for case in cases)),
        errors=str(sum(case.verdict not in (*DECIDED, "skipped") for case in cases)),
        skipped=str(sum(case.verdict == "skipped" for case in cases)),
        name=name,
        time=str(seconds),
    )
    for case in cases:
        _add(suite, name, case)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


def _trial_case(trial: TrialSummary) -> JunitCase:
    name = f"trial {trial.trial}: {trial_name(trial)}"
    return JunitCase(name, trial.verdict, trial.duration_s, trial.error or "", not_ok(trial.outcomes))


def _catch_case(entry: FindingEntry) -> JunitCase:
    name = f"{entry.sort} {entry.id}: {entry.title}"
    details = "\n".join([*entry.details, entry.said]).strip()
    return JunitCase(name, _RESULTS[entry.weight], 0.0, entry.details[0], details)


def _add(suite: ElementTree.Element, classname: str, case: JunitCase) -> None:
    element = ElementTree.SubElement(
        suite, "testcase", classname=classname, name=printable(case.name), time=str(case.seconds)
    )
    if case.verdict != "passed":
        tag = _TAGS.get(case.verdict, "error")
        problem = ElementTree.SubElement(
            element, tag, message=one_line(case.message, _MESSAGE_WIDTH), type=case.verdict
        )
        problem.text = printable(case.details)


# For a job summary or a bug report.

_SHORTEST_FENCE = 3


def escaped(text: str) -> str:
    """Markdown that shows as itself, on one line: no markup, HTML, link or mention."""
    text = re.sub(r"[\\`*_\[\]|~#!$]", r"\\\g<0>", one_line(text, _WIDTH))
    return html.escape(text, quote=False).replace("@", "&#64;").replace("://", "&#58;//")


def fenced(text: str, language: str = "text") -> str:
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(_SHORTEST_FENCE, longest + 1)
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def as_markdown(summary: Summary, command_report: CommandReport) -> str:
    shown = [tables.trials_table(summary, command_report), tables.outages_table(summary), tables.errors_table(summary)]
    if len(summary.kinds) > 1:
        shown.append(tables.kinds_table(summary))
    parts = [f"## {result_text(summary.verdict)}: {escaped(summary.message)}", _facts(summary, command_report)]
    parts += map(_entry, entries(summary))
    if covered := coverage_facts(summary):
        parts += ["### Coverage", as_list(covered)]
    parts += [as_table(table) for table in shown if table.rows]
    if summary.trials:
        parts.append(escaped(FEW_SAMPLES))
    if summary.next_command:
        parts += ["### Next", fenced(summary.next_command, "sh")]
    return "\n\n".join(parts) + "\n"


def _facts(summary: Summary, command_report: CommandReport) -> str:
    target = Fact("Target", " ".join(filter(None, (summary.url, summary.model))))
    notes = [Fact("Note", text) for text in summary.warnings]
    return as_list([target, *facts(summary, command_report), *notes])


def as_list(shown: list[Fact]) -> str:
    return "\n".join(f"- **{label}:** {escaped(text)}" if label else f"  - {escaped(text)}" for label, text in shown)


def _entry(entry: FindingEntry) -> str:
    parts = [f"### {entry.sort.capitalize()} {entry.id}: {escaped(entry.title)}"]
    parts.append("\n".join(f"- {escaped(detail)}" for detail in entry.details))
    if entry.said:
        parts.append(fenced(clip(entry.said, _WIDTH)))
    return "\n\n".join(parts)


def as_table(table: tables.Table) -> str:
    lines = [table.header, ["---"] * len(table.header)]
    lines += [list(map(escaped, row)) for row in table.rows[: tables.MOST_ROWS]]
    return f"### {table.title}\n\n" + "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
