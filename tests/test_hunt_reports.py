"""What a user reads of a hunt, from its journal alone."""

import csv
import io
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from loadgen import UsageError
from loadgen.commands.compare.command import compare
from loadgen.commands.hunt.charts import hunt_charts
from loadgen.commands.hunt.view import HuntReport, pair_matrix
from loadgen.model import events
from loadgen.report.exports import as_csv, as_junit, as_markdown
from loadgen.report.html import as_html
from loadgen.report.live import LiveView
from loadgen.report.progress import Lines
from loadgen.report.summary import summarize
from loadgen.report.terminal import print_document
from loadgen.store.state import load_state
from tests.journals import record
from tests.synthetic_hunts import COMPLETED, EPISODES, SURVEY, found, hunt_state, rechecked, stored_hunt, suspected

COMMAND_REPORT = HuntReport()
INTERRUPTED = events.End(t=40, stop_reason="interrupted", signal=15)
LOST = events.End(t=40, stop_reason="server_not_recovered", message="It died.", hint="Pass --restart-cmd.")
DEAD_AT_ONCE = events.PreflightFailed(state="down", reason="control", record=record("disconnected"))
THROTTLED = events.Hunted(episodes=1, outcomes={"throttled": 9})
HOSTILE = "=cmd </script><img src=x> \x1b[2J [bold]![a](http://x) ```"


def summary_of(*happenings):
    return summarize(hunt_state(SURVEY, *happenings), COMMAND_REPORT)


def document_of(state):
    return COMMAND_REPORT.document(state, summarize(state, COMMAND_REPORT))


def screen(state):
    console = Console(file=io.StringIO(), width=80, markup=False)
    print_document(console, document_of(state))
    return console.file.getvalue()


def page_of(state):
    """Return the page without its scripts."""
    return as_html(document_of(state)).partition("</main>")[0]


@pytest.mark.parametrize(
    ("happenings", "verdict", "code", "incident"),
    [
        ([EPISODES, COMPLETED], "passed", 0, None),
        ([EPISODES, suspected(), rechecked(1, "shows"), COMPLETED], "passed", 0, None),
        ([EPISODES, suspected(lasting=True), events.Withdrawn(id=1), COMPLETED], "passed", 0, None),
        ([EPISODES, suspected(lasting=True), found(2), found(1), COMPLETED], "failed", 1, "findings/001"),
        ([EPISODES, suspected(1), suspected(2, seen=2), COMPLETED], "failed", 1, "unconfirmed/002"),
        ([suspected(lasting=True), LOST], "failed", 1, "unconfirmed/001"),
        ([found(), INTERRUPTED], "failed", 1, "findings/001"),
        ([DEAD_AT_ONCE, events.End(stop_reason="preflight_failed")], "failed", 1, None),
        ([COMPLETED], "inconclusive", 3, None),
        ([THROTTLED, COMPLETED], "inconclusive", 3, None),
        ([EPISODES, rechecked(1, "shows"), LOST], "inconclusive", 3, None),
        ([EPISODES, INTERRUPTED], "interrupted", 143, None),
        ([EPISODES], "interrupted", 130, None),
    ],
)
def test_the_verdict(happenings, verdict, code, incident):
    summary = summary_of(*happenings)
    assert (summary.verdict, summary.exit_code) == (verdict, code)
    assert (summary.failure and summary.failure.incident) == incident
    assert verdict.upper() in screen(hunt_state(SURVEY, *happenings))


def test_a_hunt_that_found_nothing_says_what_it_covered_and_what_it_could_not():
    avoided = events.Hunted(avoided=["seed"])
    state = hunt_state(SURVEY, EPISODES, avoided, suspected(), rechecked(1, "shows"), rechecked(2, "mended"), COMPLETED)
    summary = summarize(state, COMMAND_REPORT)
    coverage = summary.coverage
    assert (coverage.pairs_tried, coverage.pairs_total, coverage.untried_pairs) == (2, 3, [("seed", "stop")])
    assert (summary.totals.requests, summary.totals.failures, summary.totals.latency_ms) == (100, 2, None)
    shown = " ".join(screen(state).split())
    for part in (
        "found nothing new in 1m. It tested 2 of 3 pairs of request features",
        "Untested pairs seed + stop",
        "Avoided after a failure, some or all requests with: a random seed (seed)",
        "Not ok 3 throttled, 2 server_error",
        "Skipped tools",
        "Not supported an image (images): no vision",
        "1 error happened only once",
        "still reproduces: Old 1",
        "fixed: Old 2",
    ):
        assert part in shown


def test_a_card_shows_request_fields_as_code_and_says_what_was_avoided():
    finding = found(needs='Send one request with `stop: ["<b>"]`.', avoided="requests with `stop`")
    state = hunt_state(SURVEY, EPISODES, finding, COMPLETED)
    page = page_of(state)
    assert "<p>Send one request with <code>stop: [&#34;&lt;b&gt;&#34;]</code>.</p>" in page
    assert '<th scope="row">a client disconnect (cancel)</th>' in page
    assert "Avoided after finding 1: requests with `stop`" in " ".join(screen(state).split())


def test_the_screen_leads_with_findings_and_says_why_the_hunt_stopped():
    shown = screen(hunt_state(SURVEY, EPISODES, rechecked(1, "shows"), suspected(lasting=True), found(), LOST))
    order = [
        "Bug 1",
        "needs 2 requests",
        "findings/001",
        "Stray 1",
        "Old 1",
        "Tested",
        "It died. Pass --restart-cmd.",
    ]
    assert sorted(order, key=shown.index) == order
    assert max(map(len, shown.splitlines())) <= 80


@pytest.mark.parametrize(
    ("happenings", "command"),
    [
        ([found(1, script=False), found(2), COMPLETED], "python ./findings/002/repro.py server"),
        ([found(script=False), COMPLETED], "loadgen shrink ./findings/001 server"),
        ([suspected(lasting=True), LOST], "loadgen shrink ./unconfirmed/001 server"),
        ([found(), INTERRUPTED], "loadgen hunt server --resume ."),
        ([suspected(), COMPLETED], None),
    ],
)
def test_the_next_command(happenings, command):
    assert summary_of(EPISODES, *happenings).next_command == command


def test_a_killed_hunt_keeps_its_findings():
    stored_hunt("night", SURVEY, EPISODES, found(finished=False), found(title="Shrunk"))
    summary = summarize(load_state(Path("night")), COMMAND_REPORT)
    assert summary.message == "The hunt was killed after 30s, with 1 finding."
    assert [finding.title for finding in summary.findings] == ["Shrunk"]


def test_hunts_are_not_compared():
    stored_hunt("night", SURVEY, EPISODES, COMPLETED)
    with pytest.raises(UsageError, match="--known night"):
        compare(Path("night"), Path("night"), "10%", None, draw=False)


def test_the_log_gives_each_finding_once_and_the_time_left():
    state = hunt_state(SURVEY, EPISODES, events.Restart(), found(1), found(2, finished=False))
    out = io.StringIO()
    lines = Lines(out)
    lines.doing("episode 5")
    for now_s in (30, 31, 40):
        lines.refresh(state, COMMAND_REPORT, now_s, 0)
    assert out.getvalue().splitlines() == [
        "Finding 1: Bug 1",
        "[40s] 20s left, 4 episodes, 2 of 3 feature pairs, 1 restart, 2 findings; episode 5",
    ]


def test_the_live_view_shows_a_finding_that_is_still_being_shrunk(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    out = io.StringIO()
    view = LiveView(out)
    view.doing("shrinking")
    view.refresh(hunt_state(SURVEY, EPISODES, found(finished=False)), COMMAND_REPORT, 30, 0)
    view.close()
    assert all(part in out.getvalue() for part in ("━" * 8 + "─" * 8, "shrinking", "30s left", "Finding 1: Bug 1"))


def test_the_page_leads_with_findings_and_links_only_what_is_there():
    elsewhere = found(2, folder="../night/findings/001")
    state = stored_hunt("night", SURVEY, EPISODES, found(), elsewhere, suspected(), rechecked(1, "mended"), COMPLETED)
    Path("night/findings/001").mkdir(parents=True)
    Path("night/findings/001/repro.py").touch()
    page = page_of(state)
    assert re.findall("<h2>(.*?)<", page) == [
        "Findings",
        "Unconfirmed",
        "Known findings",
        "Coverage",
        "Over time",
        "Settings",
    ]
    assert re.findall('<a href="([^#].*?)"', page) == ["findings/001/repro.py"]


def test_a_page_has_no_empty_section():
    assert re.findall("<h2>(.*?)<", page_of(hunt_state(SURVEY, EPISODES, COMPLETED))) == [
        "Coverage",
        "Over time",
        "Settings",
    ]
    assert re.findall("<h2>(.*?)<", page_of(hunt_state(DEAD_AT_ONCE))) == ["Settings"]


def test_the_matrix_marks_pairs_and_features_that_fail_alone():
    summary = summary_of(EPISODES, found(1), found(2, features=["seed"]))
    matrix = pair_matrix(summary.coverage, summary.findings)
    assert {name: [cell.link or cell.state for cell in row] for name, row in matrix.rows.items()} == {
        "stop": ["same", "#finding-1", "untried"],
        "cancel": ["#finding-1", "same", "tried"],
        "seed": ["untried", "tried", "#finding-2"],
    }


def test_the_timeline():
    later = events.Hunted(t=40, outcomes={"ok": 20}, pairs=[("cancel", "stop"), ("seed", "stop")], investigating_s=1)
    charts = {
        chart.id: chart.data
        for chart in hunt_charts(hunt_state(SURVEY, EPISODES, later, found(), events.Restart(t=12)))
    }
    assert [(row["name"], row["x"]) for row in charts["hunt-marks"]] == [("restart", [12]), ("finding", [10])]
    assert charts["hunt-requests"][0]["y"][1:] == [3.333, 2]
    assert charts["hunt-pairs"][0]["y"] == [0, 2, 3]
    assert charts["hunt-investigating"][0]["y"] == [0, 6, 7]


def test_a_night_keeps_few_points_and_loses_no_count():
    hunt = hunt_state(*(events.Hunted(t=t, episodes=1, outcomes={"ok": 2}) for t in range(2001))).hunt
    assert len(hunt.points) <= 400
    assert (sum(point.outcomes["ok"] for point in hunt.points), hunt.points[-1].t) == (4002, 2000)


def test_junit_has_a_case_for_each():
    catch = found(), suspected(1, seen=3), suspected(2), rechecked(1, "shows"), rechecked(2, "mended")
    [suite] = ElementTree.fromstring(as_junit(document_of(hunt_state(SURVEY, EPISODES, *catch, COMPLETED))))
    assert {case.get("name"): [child.tag for child in case] for case in suite} == {
        "verdict": ["failure"],
        "finding 1: Bug 1": ["failure"],
        "unconfirmed 1: Stray 1": ["failure"],
        "unconfirmed 2: Stray 2": ["skipped"],
        "known 1: Old 1": ["skipped"],
        "known 2: Old 2": [],
    }
    assert [suite.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["6", "3", "0", "2"]


def test_hostile_text_stays_text_in_a_hunt():
    survey = events.Surveyed(features=[HOSTILE, "seed"], unsupported={"images": HOSTILE}, skipped=[])
    texts = {"title": HOSTILE, "message": HOSTILE, "features": [HOSTILE]}
    state = hunt_state(survey, EPISODES, found(needs=HOSTILE, **texts), suspected(**texts), COMPLETED)
    document = document_of(state)
    page = as_html(document)
    markdown = MarkdownIt().render(as_markdown(document))
    assert all("&lt;img src=x" in text and "<img src=x" not in text for text in (page, markdown))
    assert "<a " not in markdown
    assert "\\x1b[2J [bold]" in screen(state)
    assert "\x1b" not in screen(state) + markdown + page_of(state)
    assert "<img src=x>" in ElementTree.fromstring(as_junit(document))[0][1].get("name")
    rows = [(row["sort"], row["title"][:5]) for row in csv.DictReader(io.StringIO(as_csv(document)))]
    assert rows == [("finding", "'=cmd"), ("unconfirmed", "'=cmd")]
