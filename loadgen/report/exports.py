"""A summary as Markdown, CSV or JUnit XML. Foreign text stays text in each."""

import csv
import io
import re
from xml.etree import ElementTree

from loadgen.model import FAILURES, Json
from loadgen.report import tables
from loadgen.results.stats import MEASURES
from loadgen.text import one_line, printable


def escaped(text: str) -> str:
    """Markdown that shows as itself, on one line: no markup, HTML, link or mention."""
    text = re.sub(r"[\\`*_\[\]|~#!$]", r"\\\g<0>", one_line(text, 2000))
    return (
        text.replace("&", "&amp;")
        .replace("<", "&lt;")
        .replace(">", "&gt;")
        .replace("@", "&#64;")
        .replace("://", "&#58;//")
    )


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def _table(table: tables.Table) -> str:
    lines = [table.header, ["---"] * len(table.header), *([escaped(cell) for cell in row] for row in table.rows[:200])]
    return f"### {table.title}\n\n" + "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def as_markdown(summary: Json) -> str:
    parts = [f"## {tables.result_text(summary['verdict'])}: {escaped(summary['message'])}"]
    target = ("Target", " ".join(filter(None, (summary["url"], summary["model"]))))
    facts = [target, *tables.facts(summary), *(("Note", text) for text in summary["warnings"])]
    parts.append("\n".join(f"- **{label}:** {escaped(text)}" for label, text in facts))
    errors = [
        [f"{row['count']:,}", row["outcome"], one_line(row["example"] or "", 300)] for row in summary["errors"][:20]
    ]
    shown = [
        tables.trials_table(summary),
        tables.outages_table(summary),
        tables.Table("Errors", ["count", "outcome", "example"], errors),
    ]
    shown += [tables.kinds_table(summary)] if len(summary["kinds"]) > 1 else []
    parts += [_table(table) for table in shown if table.rows]
    if summary["trials"]:
        parts.append(escaped(tables.FEW_SAMPLES))
    if summary["next_command"]:
        parts += ["### Next", fenced(summary["next_command"], "sh")]
    return "\n\n".join(parts) + "\n"


def _cell(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = one_line(value, 2000)
    # With semicolons as its separator it also splits a cell there, quoted or not.
    return re.sub(r"(^|;\s*)(?=[=+\-@])", r"\1'", text)


def as_csv(summary: Json) -> str:
    """A row for each trial."""
    plain = ["trial", "phase", "concurrency", "rate", "verdict", "requests", "failures", "peak_in_flight"]
    plain += ["input_tokens", "output_tokens", "requests_per_s", "output_tokens_per_s", "goodput_per_s"]
    outcomes = "ok", "cancelled", *sorted(FAILURES), "client_error"
    figures = "mean", "p50", "p90", "p99", "max"
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow([*plain, *outcomes, *(f"{m}_{name}" for m in MEASURES for name in figures), "model", "error"])
    for trial in summary["trials"] or [{"phase": "preflight", "verdict": summary["verdict"], "outcomes": {}}]:
        error = (summary["failure"] or {}).get("message") if trial["verdict"] == "failed" else None
        row = [*map(trial.get, plain), *(trial["outcomes"].get(name, 0) for name in outcomes)]
        row += [(trial.get(measure) or {}).get(name) for measure in MEASURES for name in figures]
        writer.writerow(map(_cell, [*row, summary["model"], trial.get("error") or error]))
    return out.getvalue()


def as_junit(summary: Json) -> bytes:
    """One case for the verdict, and one for each trial that passed or failed."""
    name = f"loadgen.{summary['command']}"
    details = "\n".join(f"{label}: {text}" for label, text in tables.facts(summary))
    cases = [("verdict", summary["verdict"], summary["duration_s"], summary["message"], details)]
    for trial in summary["trials"] if summary["command"] in ("ramp", "replay") else ():
        if trial["verdict"] in ("passed", "failed"):
            label = f"trial {trial['trial']}: {trial['phase']} {tables.load_text(trial)}".rstrip(" -")
            cases.append(
                (label, trial["verdict"], trial["duration_s"], trial["error"] or "", tables.not_ok(trial["outcomes"]))
            )
    verdicts = [case[1] for case in cases]
    counts = {"tests": len(cases), "failures": verdicts.count("failed")}
    counts["errors"] = len(cases) - verdicts.count("passed") - counts["failures"]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {k: str(n) for k, n in counts.items()}, name=name, time=str(summary["duration_s"])
    )
    for label, verdict, seconds, message, text in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=printable(label), time=str(seconds))
        if verdict != "passed":
            tag = "failure" if verdict == "failed" else "error"
            ElementTree.SubElement(case, tag, message=one_line(message, 1000), type=verdict).text = printable(text)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))
