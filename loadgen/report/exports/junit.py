"""JUnit XML: a case for the verdict, for each trial that is a test in itself, and for each of a hunt's catch."""

from typing import Literal, NamedTuple
from xml.etree import ElementTree

from loadgen.model.summary import DECIDED, Summary, TrialSummary, Verdict
from loadgen.report.catch import Entry, Weight, entries
from loadgen.report.cells import not_ok, trial_name
from loadgen.report.facts import coverage_facts, facts
from loadgen.report.stories.story import Story
from loadgen.text import one_line, printable

_MESSAGE_WIDTH = 1000
_Result = Verdict | Literal["skipped"]
_RESULTS: dict[Weight, _Result] = {"fails": "failed", "excused": "skipped", "fine": "passed"}
_TAGS = {"failed": "failure", "skipped": "skipped"}  # any other that did not pass is an error


class Case(NamedTuple):
    name: str
    verdict: _Result
    seconds: float
    message: str
    details: str


def as_junit(summary: Summary, story: Story) -> bytes:
    shown = coverage_facts(summary) + facts(summary, story)
    details = "\n".join(f"{label}: {text}" if label else f"  {text}" for label, text in shown)
    cases = [Case("verdict", summary.verdict, summary.duration_s, summary.message, details)]
    if story.tests_each_trial:
        cases += [_trial_case(trial) for trial in summary.trials if trial.verdict in DECIDED]
    cases += map(_catch_case, entries(summary))
    return as_suite(summary.command, summary.duration_s, cases)


def as_suite(command: str, seconds: float, cases: list[Case]) -> bytes:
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


def _trial_case(trial: TrialSummary) -> Case:
    name = f"trial {trial.trial}: {trial_name(trial)}"
    return Case(name, trial.verdict, trial.duration_s, trial.error or "", not_ok(trial.outcomes))


def _catch_case(entry: Entry) -> Case:
    name = f"{entry.sort} {entry.id}: {entry.title}"
    details = "\n".join([*entry.details, entry.said]).strip()
    return Case(name, _RESULTS[entry.weight], 0.0, entry.details[0], details)


def _add(suite: ElementTree.Element, classname: str, case: Case) -> None:
    element = ElementTree.SubElement(
        suite, "testcase", classname=classname, name=printable(case.name), time=str(case.seconds)
    )
    if case.verdict != "passed":
        tag = _TAGS.get(case.verdict, "error")
        problem = ElementTree.SubElement(
            element, tag, message=one_line(case.message, _MESSAGE_WIDTH), type=case.verdict
        )
        problem.text = printable(case.details)
