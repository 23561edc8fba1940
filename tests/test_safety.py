"""loadgen stops when told, leaves nothing running, and never loses output or a flag in silence."""

import asyncio
import json
import os
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import anyio
import pytest
from typer.testing import CliRunner

import loadgen
from loadgen.cli.main import Forgiving, build_app
from loadgen.config.options import Settings, Spelling
from loadgen.config.parse import parse_values
from loadgen.masking import Redactor
from loadgen.server.process import Process
from loadgen.workload.profile_file import load_profile
from tests.support import FIXTURES, LOADGEN, TINY, TINY_FLAGS, is_gone, wait_for


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_run_inside_an_event_loop_and_then_reaches_the_caller(mock, cleanup, number):
    def answer(call):
        if call.number == 2:
            os.kill(os.getpid(), number)
        call.good()

    async def notebook():
        return loadgen.run(mock(answer).url, duration="20s", out="run", **TINY)

    summary_was_there = []
    before = signal.signal(number, lambda *_: summary_was_there.append(Path("run/summary.json").exists()))
    cleanup.callback(signal.signal, number, before)
    summary = asyncio.run(notebook())
    assert (summary.verdict, summary.exit_code) == ("interrupted", 128 + number)
    assert summary_was_there == [True]


def test_closed_standard_streams_do_not_change_the_exit_code(mock):
    command = [*LOADGEN, "run", mock().url, "-n", "1", *TINY_FLAGS]
    assert subprocess.run(["sh", "-c", '"$@" <&- 2>&-', "sh", *command], capture_output=True).returncode == 0


def test_output_that_is_cut_short_is_an_error():
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    shutil.copytree(FIXTURES / "format-1/slo", "run")
    with open("out.json", "w") as out:
        command = [*LOADGEN, "report", "run", "--format", "json"]
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run(command, stdout=out, stderr=subprocess.PIPE, preexec_fn=small_files, env=environment)
    assert done.returncode == 3
    assert b"output is incomplete" in done.stderr


def test_a_broken_pipe_is_no_error_and_costs_no_descriptor(cleanup):
    reader, writer = os.pipe()
    cleanup.callback(os.close, writer)
    os.close(reader)
    stream = Forgiving(None, writer)
    stream.write("lost")
    next_free = os.dup(writer)
    os.close(next_free)
    assert stream.lost is None
    assert next_free <= reader


@pytest.mark.parametrize("killed", [False, True])
def test_a_daemon_is_ended_and_a_stranger_is_not(cleanup, killed):
    stranger = cleanup.enter_context(subprocess.Popen(["sleep", "60"]))
    cleanup.callback(stranger.kill)
    daemonise = "(env -i setsid sleep 60 >/dev/null 2>&1 & echo $! > daemon)"
    process = Process(daemonise, Path("log"), Redactor())
    wait_for(lambda: process.exit_code == 0)
    daemon = int(Path("daemon").read_text())
    assert not is_gone(daemon)
    if killed:  # all that the watchdog sees of loadgen's death
        process._watchdog.stdin.close()
        process._watchdog.wait(20)
    else:
        anyio.run(process.end)
    wait_for(lambda: is_gone(daemon), 10)
    assert stranger.poll() is None


NUMERIC = [
    name
    for name, field in Settings.model_fields.items()
    if name not in ("url", "source", "pasted", "known_bodies", "private_texts")
    and Spelling.of(field).metavar in ("N", "T", "R", "X", "SHARE", "PERCENT", "1,8,64")
]


@pytest.mark.parametrize(
    "text",
    ["9" * 23, "9" * 5000, "1e308", "1e999", "inf", "nan", "9" * 400 + "s", "9" * 400 + "%"],
    ids=lambda text: text[-24:],
)
def test_no_flag_takes_a_huge_or_endless_number(text):
    assert len(NUMERIC) > 25
    for name, value in [*((name, text) for name in NUMERIC), ("slo", f"ttft_ms.p99<{text}")]:
        with pytest.raises(loadgen.UsageError, match=name.replace("_", "-")):
            parse_values({"url": "h", name: value})


@pytest.mark.parametrize("value", ["NaN", "1e999", "[" * 200 + "]" * 200, "[" * 99_999], ids=len)
def test_a_param_that_json_cannot_hold_is_refused(value):
    with pytest.raises(loadgen.UsageError, match="--param"):
        parse_values({"url": "h", "param": f"x={value}"})


def bomb(template):
    levels = [f"k{n + 1}: &a{n + 1} " + template % ", ".join([f"*a{n}"] * 9) for n in range(12)]
    return "params: {k0: &a0 {x: 1}, " + ", ".join(levels) + "}"


@pytest.mark.parametrize(
    ("field", "said"),
    [
        (bomb("[%s]"), "500,000 values"),
        (bomb("{<<: [%s]}"), "500,000 values"),
        ("params: &a {x: *a}", "500,000 values"),
        ("weight: 1e308", "at most 1,000,000,000,000"),
        ("params: {temperature: .inf}", "no number inf"),
        ("vary: {top_p: [.nan]}", "no number nan"),
        (f"shared_prefix: {{tokens: 4, pool: {'9' * 23}}}", "at most"),
        (f"cancel: {{after_tokens: {'9' * 23}}}", "at most"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_profile_beyond_the_limits_is_refused(field, said):
    Path("p.yaml").write_text(f"requests:\n- input_tokens: 20\n  output_tokens: 4\n  {field}\n")
    with pytest.raises(loadgen.UsageError, match=said):
        load_profile("p.yaml")


def test_a_flag_given_twice_with_different_values_gets_a_notice(mock):
    twice = "--profile chat --profile short -n 2 --requests=1 --no-stream --stream --param a=1 --param a=2"
    harmless = "--seed 1 --seed 1 --allow x --allow y --param b=1"
    words = ["run", mock().url, "--json", *TINY_FLAGS, *twice.split(), *harmless.split()]
    done = CliRunner().invoke(build_app("run"), words)
    notices = [text for text in json.loads(done.stdout)["warnings"] if "more than once" in text]
    assert sorted(text.partition(" was")[0] for text in notices) == ["--param a", "--profile", "--requests", "--stream"]
    assert all(text in done.stderr for text in notices)
    done = CliRunner().invoke(build_app("run"), ["profiles", "--schema", "--seed", "1", "--seed", "2"])
    assert "--seed was given more than once" in done.stderr
