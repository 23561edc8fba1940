"""JUnit XML: one case for the verdict, and where trials are tests in themselves, one for each."""

from typing import NamedTuple
from xml.etree import ElementTree

from loadgen.model.summary import DECIDED, Summary, TrialSummary, Verdict
from loadgen.report.cells import not_ok, trial_name
from loadgen.report.facts import facts
from loadgen.report.stories.story import Story
from loadgen.text import one_line, printable

_MESSAGE_WIDTH = 1000


class _Case(NamedTuple):
    name: str
    verdict: Verdict
    seconds: float
    message: str
    details: str


def as_junit(summary: Summary, story: Story) -> bytes:
    details = "\n".join(f"{label}: {text}" for label, text in facts(summary, story))
    cases = [_Case("verdict", summary.verdict, summary.duration_s, summary.message, details)]
    if story.tests_each_trial:
        cases += [_trial_case(trial) for trial in summary.trials if trial.verdict in DECIDED]
    name = f"loadgen.{summary.command}"
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        tests=str(len(cases)),
        failures=str(sum(case.verdict == "failed" for case in cases)),
        errors=str(sum(case.verdict not in DECIDED for case in cases)),
        name=name,
        time=str(summary.duration_s),
    )
    for case in cases:
        _add(suite, name, case)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


def _trial_case(trial: TrialSummary) -> _Case:
    name = f"trial {trial.trial}: {trial_name(trial)}"
    return _Case(name, trial.verdict, trial.duration_s, trial.error or "", not_ok(trial.outcomes))


def _add(suite: ElementTree.Element, classname: str, case: _Case) -> None:
    element = ElementTree.SubElement(
        suite, "testcase", classname=classname, name=printable(case.name), time=str(case.seconds)
    )
    if case.verdict != "passed":
        tag = "failure" if case.verdict == "failed" else "error"
        problem = ElementTree.SubElement(
            element, tag, message=one_line(case.message, _MESSAGE_WIDTH), type=case.verdict
        )
        problem.text = printable(case.details)
