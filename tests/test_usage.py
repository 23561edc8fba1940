"""Mistakes get a short message with the mend, and secrets get nowhere."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loadgen
from loadgen.protocols.address import parse_url
from loadgen.units import parse_count, parse_duration, parse_tokens
from tests.support import TINY, TINY_FLAGS, cli, free_port, managed


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("localhost:8000", {"base": "http://localhost:8000", "api": None, "root": None}),
        ("'https://h/v1/'", {"base": "https://h", "api": None, "root": "/v1"}),
        ("h/team/a/v1/chat/completions?v=2", {"base": "http://h/team/a", "api": "chat", "query": "v=2"}),
        (
            "h/openai/deployments/d/completions",
            {"base": "http://h/openai/deployments/d", "api": "completions", "root": ""},
        ),
        ("h/v1/models", {"base": "http://h", "api": None}),
        ("[::1]:80/v2/models/e/generate", {"base": "http://[::1]:80", "api": "triton", "model": "e", "stream": False}),
        (
            "h/x/v2/models/e/versions/3/generate_stream",
            {"base": "http://h/x", "root": "/v2/models/e/versions/3", "stream": True},
        ),
        ("http://me:p%40ss@h", {"base": "http://h", "login": "me:p@ss"}),
    ],
)
def test_a_url_means_what_it_looks_like(url, expected):
    address = parse_url(url)
    api = address.apis[0] if len(address.apis) == 1 else None
    assert expected.items() <= (address._asdict() | address.route._asdict() | {"api": api}).items()


@given(st.text())
def test_no_url_raises_anything_but_a_usage_error(text):
    try:
        assert parse_url(text).base.startswith("http")
    except loadgen.UsageError as error:
        assert error.hint


def test_durations_and_counts():
    assert [parse_duration(t) for t in ("90s", "15m", "8h", "1h30m", "250ms", "1.5", "2 min")] == [
        90,
        900,
        28800,
        5400,
        0.25,
        1.5,
        120,
    ]
    assert [parse_tokens(t) for t in ("8k", "8K", "8,192", "8 192", "8192.0", "8_192")] == [8192] * 6
    assert parse_count("2k") == 2000


@pytest.mark.parametrize(
    ("options", "mend"),
    [
        ({"duration": "soon"}, "90s"),
        ({"duration": "nan"}, "90s"),
        ({"concurrency": 0}, "--concurrency"),
        ({"concurrency": 8, "requests": 4}, "-n 8"),
        ({"concurrency": 8, "rate": 4}, "--max-in-flight"),
        ({"concurency": 8}, "Did you mean concurrency"),
        ({"input_tokens": "900..100"}, "smaller number first"),
        ({"input_tokens": "8.192"}, "without the dot"),
        ({"slo": "ttft.p99<2"}, "2ms or 2s"),
        ({"slo": "speed>2"}, "ttft.p99<2s"),
        ({"max_error_rate": 5}, "--max-error-rate"),
        ({"param": "temperature"}, "key=value"),
        ({"param": "messages=[]"}, "--data or --body"),
        ({"header": "no colon"}, "Name: value"),
        ({"header": "A: b\r\nC: d"}, "one line"),
        ({"profile": "mixed-lenght"}, "Did you mean mixed-length"),
        ({"body": "x", "input_tokens": 5}, "byte for byte"),
        ({"body": "missing.json"}, "Check the path"),
        ({"cacert": "missing.pem"}, "PEM"),
        ({"url": "ftp://h"}, "HTTP and HTTPS"),
        ({"url": "h:port"}, "localhost:8000"),
        ({"url": "h/v1/rerank"}, "--api raw"),
        ({"url": "h/v1/completions", "api": "triton"}, "protocols differ"),
    ],
    ids=str,
)
def test_wrong_input_is_refused_before_anything_is_made(options, mend):
    with pytest.raises(loadgen.UsageError) as refusal:
        loadgen.run(**{"url": f"127.0.0.1:{free_port()}"} | options)
    assert mend in str(refusal.value)
    assert not list(Path().iterdir())


def test_what_only_the_server_can_show_is_exit_2_and_leaves_the_folder_free(sim):
    url = sim(api_key="right-key", context_window=1000).url
    good = {"url": url, "api_key": "right-key", "out": "run", "requests": 1, **TINY}
    for options, words in [
        ({"api_key": "wrong-key"}, "Incorrect API key.*\n.*--api-key"),
        ({"model": "nope"}, "does not exist.*\n.*It lists: sim"),
        ({"model": "nope", "api": "triton"}, "unknown model.*\n.*ensemble"),
        ({"url": f"{url}/typo"}, "No inference API answers"),
        ({"url": url.replace("http", "https")}, "http://"),
        ({"input_tokens": 1000}, "cannot fit.*\n.*--input-tokens below 1,000"),
        ({"input_tokens": 1500, "context_window": 2000}, "maximum context length is 1000.*\n.*--context-window"),
        ({"api": "triton", "model": "vllm_model", "param": "top_z=1"}, "top_z.*\n.*--param"),
        ({"server_cmd": "true"}, "already answers"),
    ]:
        with pytest.raises(loadgen.UsageError, match=words):
            loadgen.run(**good | options)
    assert loadgen.run(**good).passed
    done = cli("run", url, "--out", "run")
    assert (done.returncode, done.stdout, done.stderr) == (
        2,
        "",
        "Error: run already holds a run.\nChoose another --out.\n",
    )
    assert loadgen.read_run("run").passed


def test_a_mistyped_server_command_is_not_a_failed_server():
    with pytest.raises(loadgen.UsageError, match="not found"):
        loadgen.ramp(f"127.0.0.1:{free_port()}", server_cmd="lama-server -m x")


def test_a_server_that_was_never_reached_is_inconclusive():
    done = cli("ramp", f"127.0.0.1:{free_port()}")
    assert done.returncode == 3
    assert "Connection refused" in done.stdout
    assert "--wait-ready" in done.stdout


def test_there_is_no_default_target():
    assert cli("ramp").returncode == 2


def test_a_bug_in_loadgen_is_not_exit_1(mock, monkeypatch):
    monkeypatch.setattr("loadgen.load.engine.encode", lambda *_: 1 / 0)
    summary = loadgen.run(mock().url, **TINY)
    assert (summary.exit_code, summary.stop_reason) == (3, "internal_error")
    assert "ZeroDivisionError" in Path(summary.run_dir, "crash.txt").read_text()


def test_the_prefix_query_and_headers_reach_the_server(mock):
    server = mock()
    assert loadgen.run(
        f"{server.url}/team/v1?version=2", header={"X-Team": "a"}, api_key="k", requests=1, **TINY
    ).passed
    call = server.calls[-1]
    assert (call.path, call.headers["X-Team"], call.headers["Authorization"]) == (
        "/team/v1/chat/completions?version=2",
        "a",
        "Bearer k",
    )


def everything_written(*outputs):
    return "".join([*outputs, *(path.read_text(errors="replace") for path in Path().rglob("*") if path.is_file())])


def test_secrets_reach_no_file_and_no_output(mock, monkeypatch):
    opening = "it broke " * 25  # repro.py knows the failure by this, since its own headers differ from loadgen's
    server = mock(lambda call: call.reply(500, {"error": f"{opening} {call.path} {call.headers}"}))
    hook = mock()
    monkeypatch.setenv("LOADGEN_API_KEY", "sk-SECRET-1")
    url = server.url.replace("//", "//me:SECRET-2@") + "/v1?api-key=SECRET-3"
    common = ["-H", "X-Api-Key: SECRET-4", "--junit", "junit.xml", "--notify", f"{hook.url}/hooks/SECRET-5/x"]
    ran = cli("run", url, "-n", 2, "--out", "run", *TINY_FLAGS, *common)
    shrunk = cli("shrink", "run", url, "--out", "small", *common)
    assert (ran.returncode, shrunk.returncode) == (1, 0)
    written = everything_written(
        ran.stdout, ran.stderr, shrunk.stdout, shrunk.stderr, *(c.raw.decode() for c in hook.calls)
    )
    assert "SECRET-" not in written
    assert "[redacted]" in json.loads(Path("run/summary.json").read_text())["failure"]["message"]


def test_secrets_in_the_server_command_and_its_log_are_kept_out():
    server = managed("always:exit", api_key="SECRET-key")
    server["server_cmd"] = f"echo key SECRET-key and SECRET-hf; HF_TOKEN=SECRET-hf {server['server_cmd']}"
    assert loadgen.run(**server, api_key="SECRET-key").exit_code == 1
    assert "SECRET-" not in everything_written()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"rate": 5, "slo": "requests_per_s>8"}, "No server can meet"),
        ({"max_error_rate": "1"}, "1% or 100%"),
        ({"allow": "throtled"}, "Did you mean throttled"),
    ],
)
def test_judging_that_cannot_be_what_was_meant_is_refused(options, said):
    with pytest.raises(loadgen.UsageError, match=said):
        loadgen.run("127.0.0.1:1", **options)
