"""Commands that are given a curl line, or a body and --param."""

import io
import json
import re
import shlex
from pathlib import Path

import pytest
from msgspec.structs import replace

import loadgen
from loadgen.commands.hunt.command import HUNT
from loadgen.commands.hunt.workload import scope_of, workload_of
from loadgen.config.parse import parse_options
from loadgen.model.endpoint import Calibration, Dialect, Endpoint, Job
from loadgen.server.discover import make_target
from loadgen.workload.features.table import draft_of, user_spec
from loadgen.workload.features.writing import Place, write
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
    server = sim(**QUICK | {"ttft_ms": 100})  # so that the requests of two workers overlap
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


def test_a_bodys_model_is_changed_by_param_and_a_lines_by_its_flag_too(mock):
    server = mock()
    body = FIELDS | {"model": "theirs"}
    with pytest.raises(loadgen.UsageError, match="--param model=NAME"):
        loadgen.run(server.url, body=body, model="m")
    loadgen.run(server.url, body=body, param="model=m", requests=1)
    loadgen.run(server.url, curl=line_for("h", json.dumps(body)), model="m", requests=1)
    assert {call.body["model"] for call in server.calls} == {"m"}


def test_a_route_that_no_protocol_knows_is_sent_raw(mock):
    server = mock(lambda call: call.reply(200, {"text": "a"}), always=True)
    line = """curl h/generate --json '{"text": "a", "sampling_params": {"max_new_tokens": 9, "ignore_eos": true}}'"""
    summary = loadgen.run(server.url, curl=line, param={"top_k": 2}, requests=2)
    assert (summary.verdict, {call.path for call in server.calls}) == ("passed", {"/generate"})
    assert server.calls[-1].body["sampling_params"] == {"max_new_tokens": 9, "ignore_eos": True, "top_k": 2}
    assert loadgen.replay(summary.run_dir, server.url).totals.outcomes == {"ok": 2}
    assert server.calls[-1].path == "/generate"


def test_a_file_that_was_sent_is_named_even_if_the_server_refuses_it(mock):
    server = mock(lambda call: call.reply(400, {"error": "no"}), always=True)
    Path("notes.json").write_text('{"text": "a"}')
    done = cli("run", server.url, "--curl", "curl h/upload -d @notes.json")
    assert (done.returncode, f"read from {Path('notes.json').resolve()}" in done.stderr) == (2, True)


def hunted(api, fields, params):
    """What a hunt sends of a line with no feature on it, and with a longer answer."""
    options = {"curl": f"curl h -d '{json.dumps(fields)}'", "api": api, "param": params}
    settings = parse_options("hunt", HUNT.options, "h", options, None)
    endpoint = Endpoint(dialect=Dialect(api=api), calibration=Calibration(window=4096))
    workload = workload_of(settings).varied(settings.param, endpoint.dialect)
    scope = scope_of(settings, Job(target=make_target(settings), endpoint=endpoint), workload)
    own = user_spec(scope, len(scope.user_requests) - 1)
    return [json.loads(write(draft_of(each, scope), Place(1, 1)).body) for each in (own, replace(own, answer=50))]


def test_a_hunt_keeps_the_lines_own_fields_and_changes_them_by_param():
    sent, longer = hunted("chat", FIELDS | {"tools": [TOOL], "seed": 1}, {"max_tokens": 9, "seed": None, "top_p": 0.5})
    system, user = sent["messages"]
    assert (system["role"], system["content"].endswith(" Be kind."), user) == ("system", True, FIELDS["messages"][1])
    assert {"tools": [TOOL], "top_k": 7, "top_p": 0.5, "max_tokens": 9}.items() <= sent.items()
    assert ("seed" in sent, longer["max_tokens"]) == (False, 50)


def test_a_hunt_keeps_what_other_protocols_hold_in_their_own_way():
    own = {"system": "Be kind.", "tools": [{"name": "look", "input_schema": {"type": "object"}}]}
    sent, _ = hunted("messages", own | {"messages": FIELDS["messages"][1:]}, {})
    assert own.items() <= sent.items()
    sent, _ = hunted("embeddings", {"input": ["first text", "second text"]}, {})
    assert sent["input"].endswith(" second text")
    assert "first text" not in sent["input"]


def test_a_preview_shows_the_request_without_its_keys():
    Path("line.txt").write_text(f"```sh\n{line_for('h')}\n```")
    shown = cli("profiles", "line.txt").stdout.splitlines()
    assert {"POST /v1/chat/completions?key=[redacted]", "x-api-key: [redacted]", "top_k: 7"} <= set(shown)
    assert_no_key(*shown)


@pytest.mark.parametrize("option", ["--aws-sigv4 aws:amz:us-east-1:bedrock", "--digest", "--ntlm", "--negotiate"])
def test_a_password_that_curl_would_not_send_is_not_sent(mock, option):
    server = mock()
    line = f"""curl {option} --user me:MadeUp http://h/v1/completions -d '{{"prompt": "Hi"}}'"""
    with pytest.raises(loadgen.UsageError, match=f"cannot log in as {option.split()[0]} does") as refusal:
        loadgen.run(server.url, curl=line)
    assert (server.calls, server.gets, "MadeUp" in str(refusal.value)) == ([], [], False)
