"""Every format holds the run's numbers, and foreign text stays text in each."""

import csv
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import loadgen
from loadgen.commands.report import report
from loadgen.report.notify import as_notice
from tests.support import FIXTURES, TINY, TOGETHER, cli
from tests.synthetic_runs import soak_state, write_reports

HOSTILE = (
    "=cmd|' /C calc'!A0;@x </script><img src=x onerror=alert(1)> \x1b[2J\x00 [bold]![a](http://x) <!channel> $(id)"
)


def figures(path):
    return json.loads(re.search(r'id="figures">(.*?)</script>', Path(path).read_text())[1])


def test_hostile_text_stays_text_everywhere(mock):
    server = mock(lambda call: call.reply(500, {"error": HOSTILE}) if call.number == 1 else call.good())
    server.pages["/v1/models"] = {"data": [{"id": HOSTILE, "owned_by": HOSTILE}]}
    summary = loadgen.run(server.url, requests=3, out="a $(run)", junit="junit.xml", **TINY)
    assert summary.failure["message"] == summary.model == HOSTILE
    page = Path(summary.report).read_text()
    assert "<img src=x" not in page
    assert "&lt;img src=x" in page
    terminal = cli("report", summary.run_dir).stdout
    assert "\\x1b[2J\\x00 [bold]" in terminal
    markdown = MarkdownIt().enable("table").render(cli("report", summary.run_dir, "--format", "markdown").stdout)
    assert not any(markup in markdown for markup in ("<img", "<a ", "\x1b"))
    [row] = csv.DictReader(io.StringIO(cli("report", summary.run_dir, "--format", "csv").stdout))
    assert (row["ok"], row["server_error"]) == ("2", "1")
    assert row["model"].startswith("'=cmd|' /C calc'!A0;'@x")
    assert row["error"] == row["model"]
    assert "<img src=x" in ElementTree.parse("junit.xml").find(".//failure").text
    assert "<!channel>" not in as_notice(report(Path(summary.run_dir))[1], "end")["text"]
    assert shlex.split(summary.next_command)[2] == "a $(run)/incidents/001"


def test_the_ramp_page_opens_on_the_verdict_and_charts_the_levels_in_order(sim):
    summary = loadgen.ramp(sim("in-flight=5:error", **TOGETHER).url, levels="1,4,8", slo="ttft.p50<30s", **TINY)
    page, charts = Path(summary.report).read_text(), figures(summary.report)
    assert page.index(summary.message) < page.index("out of memory") < page.index("loadgen replay") < page.index("<h2>")
    assert charts["ttft_ms"]["layout"]["xaxis"]["ticktext"] == ["1", "4", "5", "6", "8"]
    assert charts["ttft_ms"]["data"][0]["y"][0] == summary.trials[0]["ttft_ms"]["p50"]
    assert charts["ttft_ms"]["data"][0]["marker"]["symbol"][:2] == ["circle-open", "circle"]
    shapes = {shape["label"]["text"]: shape for shape in charts["ttft_ms"]["layout"]["shapes"]}
    assert (shapes["fails"]["x0"], shapes["SLO ttft.p50&lt;30s"]["y0"]) == (2.5, 30000)
    incident = json.loads(Path(summary.run_dir, summary.failure["incident"], "incident.json").read_text())
    in_flight = [request for request in incident["requests"] if request["role"] != "lead_up"]
    assert len(charts["waterfall"]["data"][0]["x"]) == len(in_flight) >= 6


def test_the_knee_is_where_throughput_stops_growing(mock):
    two_slots = threading.Semaphore(2)

    def queued(call):
        with two_slots:
            time.sleep(0.25)
        call.good()

    summary = loadgen.ramp(mock(queued).url, max_concurrency=8, rounds=1, **TINY)
    assert summary.knee_concurrency in (2, 4)
    assert f"above concurrency {summary.knee_concurrency}, more load" in cli("report", summary.run_dir).stdout


def test_thinning_hides_no_failure_and_no_spike():
    failed, slowed = iter([None] * 20_000 + ["the only one"]), iter([1] * 30_000 + [500])
    state = soak_state(
        requests=40_000, error=lambda *_: next(failed, None), slowdown=lambda t: next(slowed, 1), folder="run"
    )
    summary = write_reports(state)
    charts = figures("run/report.html")
    assert sum(charts["time-errors"]["data"][0]["y"]) == 1
    assert max(filter(None, charts["time-ttft_ms"]["data"][1]["y"])) == summary["totals"]["ttft_ms"]["max"]
    assert Path("run/report.html").stat().st_size < 8_000_000


def test_the_verdict_stands_if_drawing_fails(mock, monkeypatch):
    monkeypatch.setattr("loadgen.report.html.as_html", lambda *_: 1 / 0)
    summary = loadgen.run(mock().url, requests=1, **TINY)
    assert (summary.exit_code, summary.report) == (0, None)
    assert "could not be drawn" in summary.warnings[-1]


def test_drawing_libraries_load_only_when_a_page_is_drawn():
    code = "import sys, loadgen.cli.flags, loadgen.cli.inspection; print({'jinja2', 'plotly'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_compare_fails_on_a_lower_breaking_point_and_not_on_a_higher_one(sim):
    for name, limit in (("high", 6), ("low", 2)):
        loadgen.ramp(sim(f"in-flight={limit}:error", **TOGETHER).url, levels="2,8", rounds=1, out=name, **TINY)
    done = cli("compare", "high", "low", "--out", "both")
    assert done.returncode == 1
    assert "The first failing level fell from 7 to 3" in done.stdout
    assert [trace["name"] for trace in figures("both/report.html")["output_tokens_per_s"]["data"]] == ["high", "low"]
    assert [loadgen.compare(*pair).exit_code for pair in (("low", "high"), ("low", "low"))] == [0, 0]
    loadgen.ramp(
        sim("in-flight=6:cut", **TOGETHER).url, levels="2,8", rounds=1, out="other", input_tokens=30, output_tokens=8
    )
    other = loadgen.compare("high", "other")
    assert (other.exit_code, other.new_errors[0]["outcome"]) == (1, "truncated")
    assert "runs differ (requests)" in other.warnings[0]


def test_a_broken_configuration_is_a_regression(sim):
    loadgen.ramp(sim().url, max_concurrency=2, out="good", **TINY)
    loadgen.ramp(sim("always:error").url, max_concurrency=2, out="bad", **TINY)
    assert (cli("compare", "good", "bad").returncode, cli("compare", "bad", "good").returncode) == (1, 0)


@pytest.mark.parametrize("name", ["ramp", "soak", "shrink"])
def test_stored_runs_of_format_1_print_as_markdown(name):
    shutil.copytree(FIXTURES / "format-1" / name, name)
    assert cli("report", name, "--format", "markdown").stdout.startswith("## ✗ failed")


def test_a_stored_incident_and_run_of_format_1_replay(sim):
    url = sim("in-flight=2:exit", **TOGETHER).url
    healthy = sim()
    assert loadgen.replay(FIXTURES / "format-1/ramp", healthy.url).passed
    # A run stores a seed, not its prompts, so the way that prompts are made is part of the format.
    stored = {path.read_text() for path in FIXTURES.glob("format-1/ramp/incidents/*/bodies/*")}
    assert set() < stored <= {row["raw"] for row in healthy.seen()}
    assert loadgen.replay(FIXTURES / "format-1/ramp/incidents/001", url).replay["reproduced"] == 1


def test_readers_accept_keys_and_outcomes_that_they_do_not_know(mock):
    loadgen.run(mock().url, requests=2, out="run", **TINY)
    path = Path("run/requests.jsonl")
    path.write_text(path.read_text().replace('"outcome":"ok"', '"mood":1,"outcome":"melted"', 1))
    assert loadgen.read_run("run").totals["outcomes"] == {"melted": 1, "ok": 1}
