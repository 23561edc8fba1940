"""Whole sweeps, over real sockets."""

import asyncio
import inspect
import json
import shlex
import signal
import sys
import threading
from pathlib import Path
from xml.etree import ElementTree

import pytest

import loadgen
from loadgen.commands.table import OPTIONS
from loadgen.config.options import names_in
from tests.support import TOGETHER, Call, cli, free_port, lines, wait_for

SMALL = {"output_tokens": 2, "max_concurrency": 2, "rounds": 1}
ONE_LEVEL = {"output_tokens": 2, "levels": [1], "rounds": 1}
ONE_LEVEL_FLAGS = ["--output-tokens", 2, "--levels", 1, "--rounds", 1]
KEY = "sk-9fQ2xLp07Zt4"


def statuses(summary):
    return [cell["status"] for cell in summary["cells"]]


def test_the_function_has_exactly_the_commands_flags():
    assert sorted(inspect.signature(loadgen.sweep).parameters) == sorted(["url", *names_in(OPTIONS["sweep"])])


def test_a_token_budget_is_found_and_named(sim, mock):
    hook = mock(lambda call: call.reply(200, {}), always=True)
    server = sim("tokens=620:error", **TOGETHER)
    flags = ["--grid", "input-tokens=100,200,300,9k", "--output-tokens", 2, "--notify", hook.url, "--junit", "j.xml"]
    done = cli("sweep", server.url, *flags, "--json", "--out", "sweep")
    summary = json.loads(done.stdout)
    assert [cell["highest_passing_level"] for cell in summary["cells"]] == [6, 3, 2, None]
    assert statuses(summary) == ["limit"] * 3 + ["too_long"]
    assert done.returncode == summary["exit_code"] == 3
    assert "fails above about 600 prompt tokens in flight, at any length" in done.stderr
    assert json.loads(Path(summary["cells"][2]["run"], "run.json").read_text())["settings"]["start"] == 2
    assert [call.body["event"] for call in hook.calls] == ["end"]
    assert [case[0].tag for case in ElementTree.parse("j.xml").iter("testcase") if len(case)] == ["error"] * 2
    assert loadgen.read_run("sweep") == summary
    assert cli("report", "sweep").stdout.split() == done.stderr[done.stderr.index("Ranked by") :].split()
    with pytest.raises(loadgen.UsageError, match="sweep/cells/001"):
        loadgen.shrink("sweep", server.url)


def test_a_configuration_that_does_not_start_is_tried_once():
    port = free_port()
    server = f"exec {shlex.quote(sys.executable)} -m loadgen sim --port {port} --lifetime 60 --api-key {KEY}"
    command = (
        f"echo {{mode}} >> starts; [ {{mode}} = good ] || {{ echo 'Error: no room for {KEY}'; exit 1; }}; {server}"
    )
    grid = {"input-tokens": [20, 30], "mode": ["it's bad", "good"]}
    summary = loadgen.sweep(f"127.0.0.1:{port}", grid=grid, server_cmd=command, api_key=KEY, **ONE_LEVEL)
    assert statuses(summary) == ["not_started"] * 2 + ["at_least"] * 2
    assert Path("starts").read_text().splitlines() == ["it's bad", "good", "good"]
    assert all("no room for [redacted]" in cell.error for cell in summary.cells[:2])
    assert (summary.exit_code, summary.pick.settings) == (1, {"mode": "good"})
    assert not [path for path in Path().rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_restart_command_brings_up_each_configuration_once(mock):
    grid = ["input-tokens=20,30", "np=1,2,3"]
    command = "echo {np} >> starts; [ {np} != 2 ] || { echo no such plan; exit 1; }"
    summary = loadgen.sweep(mock().url, grid=grid, restart_cmd=command, max_restarts=0, **ONE_LEVEL)
    assert Path("starts").read_text().split() == ["1", "2", "3"]
    assert statuses(summary)[::2] == ["at_least", "not_started", "at_least"]
    assert ("no such plan" in summary.cells[3].message, summary.exit_code) == (True, 3)


def test_no_cell_is_blamed_for_what_the_last_one_broke(sim):
    server = sim("prompt=50:dead", **TOGETHER)
    summary = loadgen.sweep(server.url, grid="input-tokens=60,20,30", recovery_timeout=0, **SMALL)
    assert statuses(summary) == ["fails", "unfinished", "not_run"]
    assert (summary.cells[1].verdict, summary.stop_reason) == ("inconclusive", "server_not_recovered")


def test_what_no_cell_can_mend_is_wrong_usage(mock):
    server = mock(lambda call: call.reply(401, {"error": "no key"}), always=True)
    with pytest.raises(loadgen.UsageError, match="credentials"):
        loadgen.sweep(server.url, grid="input-tokens=20,30,40", out="sweep")
    assert (len(server.calls), list(Path().iterdir())) == (1, [])


def test_models_are_rivals_and_an_event_loop_is_no_obstacle(sim):
    url = sim(adapter="lora", **TOGETHER).url

    async def in_a_notebook():
        return loadgen.sweep(url, grid=["model=sim,typo,lora", "think-time=1ms"], input_tokens=20, **ONE_LEVEL)

    summary = asyncio.run(in_a_notebook())
    assert (statuses(summary), summary.exit_code) == (["at_least", "refused", "at_least"], 3)
    assert len(summary.pick.tied) == 1


def test_a_budget_is_for_the_whole_sweep(mock):
    server = mock(always=True)
    url = server.url
    summary = loadgen.sweep(url, grid="input-tokens=100,101,102", max_total_tokens=150, out="sweep", **ONE_LEVEL)
    assert (summary.stop_reason, summary.exit_code, statuses(summary)[-1]) == ("max_total_tokens", 3, "not_run")
    server.handler = lambda call: call.reply(401, {"error": "no key"})
    with pytest.raises(loadgen.UsageError, match="credentials"):
        loadgen.sweep(url, resume="sweep", max_total_tokens=1000)
    assert loadgen.read_run("sweep").stop_reason == "max_total_tokens"
    server.handler = Call.good
    assert loadgen.sweep(url, resume="sweep", max_total_tokens=1000).passed
    with pytest.raises(loadgen.UsageError, match="already finished"):
        loadgen.sweep(url, resume="sweep")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_sweep_that_was_ended_goes_on(mock, fork, number, code):
    events = Path("sweep/cells/002/events.jsonl")
    held = threading.Event()

    def answer(call: Call):
        if not held.is_set() and events.exists() and "trial_start" in events.read_text():
            held.set()
            return call.hang()
        return call.good()

    url = mock(answer, always=True).url
    grid = ["--grid", "input-tokens=20,30,40", "--grid", "tag=a"]
    command = "echo {tag} >> starts"
    process = fork("sweep", url, *grid, *ONE_LEVEL_FLAGS, "--restart-cmd", command, "--out", "sweep")
    wait_for(held.is_set)
    assert loadgen.read_run("sweep").stop_reason == "running"
    again = {"resume": "sweep", "grid": "tag=a", "restart_cmd": command}
    with pytest.raises(loadgen.UsageError, match="Another loadgen"):
        loadgen.sweep(url, **again)
    (process.kill if number == signal.SIGKILL else process.terminate)()
    assert process.wait(60) == code
    stopped = loadgen.read_run("sweep")
    assert (stopped.verdict, statuses(stopped)) == ("interrupted", ["at_least", "unfinished", "not_run"])
    first = lines("sweep/cells/001/events.jsonl")

    for changes, said in [
        ({"restart_cmd": None}, "never taken from a stored file"),
        ({"grid": None}, "no stored file may set them"),
        ({"grid": "tag=b"}, "--grid tag differs"),
        ({"output_tokens": 3}, "--output-tokens differs"),
    ]:
        with pytest.raises(loadgen.UsageError, match=said):
            loadgen.sweep(url, **again | changes)
    assert cli(*shlex.split(stopped.next_command)[1:], "--quiet").returncode == 0
    assert lines("sweep/cells/001/events.jsonl") == first
    assert len(loadgen.read_run("sweep/cells/002").gaps) == 1
    assert Path("starts").read_text().split() == ["a", "a"]
