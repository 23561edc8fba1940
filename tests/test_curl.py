"""Commands that are given a curl line, or a body and --param."""

import io
import json
import re
import shlex
from pathlib import Path

import pytest

import loadgen
from tests.support import cli, lines

KEYS = {name: f"{name}Zq81xPw7Lm02" for name in ("bearer", "header", "cookie", "query")}
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
FIELDS = {
    "messages": [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "my own words"}],
    "max_tokens": 5,
    "top_k": 7,
}
BODY = json.dumps(FIELDS, indent=3)
QUICK = {"ttft_ms": 0, "prefill_ms": 0, "tpot_ms": 0}


def line_for(host, body=BODY):
    return (
        f"$ curl -x {host} '{host}/v1/chat/completions?key={KEYS['query']}' \\\n"
        f"  -H 'Authorization: Bearer {KEYS['bearer']}' -H 'x-api-key: {KEYS['header']}' \\\n"
        f"  -b 'sid={KEYS['cookie']}' -H 'accept-language: en-GB,en;q=0.9' -H 'origin: https://chat.example' \\\n"
        f"  -d '{body}' | jq"
    )


def assert_no_key(*texts):
    stored = [path.read_text(errors="replace") for path in Path("out").rglob("*") if path.is_file()]
    assert [key for key in KEYS.values() for text in (*texts, *stored) if key in text] == []


def test_a_line_on_standard_input_reaches_only_the_users_server_and_leaves_no_key(mock, monkeypatch):
    def echo(call):
        call.reply(500, {"error": f"no: {call.path} {list(call.headers.values())}"})

    theirs = mock()
    server = mock(echo)
    monkeypatch.setattr("sys.stdin", io.StringIO(line_for(theirs.url)))
    summary = loadgen.run(server.url, curl="-", requests=2, out="out/run")
    [sent, *_] = [call for call in server.calls if call.raw == BODY.encode()]
    assert sent.path == f"/v1/chat/completions?key={KEYS['query']}"
    assert (sent.headers["x-api-key"], sent.headers["cookie"]) == (KEYS["header"], f"sid={KEYS['cookie']}")
    assert (summary.verdict, theirs.calls, theirs.gets) == ("failed", [], [])
    variables = {"LOADGEN_URL", "LOADGEN_API_KEY", "LOADGEN_HEADER_X_API_KEY", "LOADGEN_HEADER_COOKIE"}
    assert set(re.findall(r"LOADGEN_\w+", summary.next_command)) == variables
    shrunk = loadgen.shrink("out/run", server.url + sent.path, api_key=KEYS["bearer"], max_trials=3, out="out/shrunk")
    assert_no_key(json.dumps(summary), json.dumps(shrunk))


def test_the_next_command_and_a_replay_need_no_line(sim):
    server = sim(**QUICK)
    line = f"curl h/v1/chat/completions -d '{BODY}'"
    summary = loadgen.ramp(server.url, curl=line, param={"top_k": None, "seed": 1}, levels=[2], workers=2, out="out")
    expected = {"messages": FIELDS["messages"], "max_tokens": 5, "seed": 1}
    assert [row["body"] for row in server.load(summary)] == [expected] * 6
    done = cli(*shlex.split(summary.next_command)[1:], "-n", 2, "--workers", 1, "--no-check-content", "--json")
    assert [row["body"] for row in server.load(json.loads(done.stdout))] == [expected] * 2
    assert [row["body"] for row in server.load(loadgen.replay("out", server.url))] == [expected] * 6


def test_a_resume_takes_the_same_line_again_or_none(mock):
    server = mock()
    line = line_for("h")
    loadgen.soak(server.url, curl=line, param={"top_k": 8}, requests=2, check_content=False, out="out")
    for options in ({"curl": line}, {}):
        events = [event for event in lines("out/events.jsonl") if "stop_reason" not in event]
        Path("out/events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
        with pytest.raises(loadgen.UsageError, match="--curl differs"):
            loadgen.soak(server.url, curl=line_for("h", BODY.replace("kind", "rude")), resume="out")
        assert loadgen.soak(server.url, resume="out", **options).verdict == "passed"
    assert_no_key()


def test_a_sweep_varies_a_line_from_standard_input(mock, monkeypatch):
    server = mock()
    monkeypatch.setattr("sys.stdin", io.StringIO(line_for("h")))
    summary = loadgen.sweep(server.url, curl="-", grid={"param.top_k": [7, 9]}, levels=[1], rounds=1, out="out")
    own = [call for call in server.calls if "top_k" in call.body]
    assert list(dict.fromkeys(call.raw.decode() for call in own)) == [BODY, json.dumps(FIELDS | {"top_k": 9})]
    assert {call.headers["authorization"] for call in own} == {f"Bearer {KEYS['bearer']}"}
    assert_no_key(json.dumps(summary))


def test_a_model_is_changed_by_param_and_not_by_its_flag(mock):
    server = mock()
    body = FIELDS | {"model": "theirs"}
    with pytest.raises(loadgen.UsageError, match="--param model=NAME"):
        loadgen.run(server.url, body=body, model="m")
    loadgen.run(server.url, body=body, param="model=m", requests=1)
    assert {call.body["model"] for call in server.calls} == {"m"}
